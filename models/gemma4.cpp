// Gemma 4: wider heads in the layers without a window, and a norm on the values. The small sizes also have an
// embedding for each layer, and their last layers take the keys and values of earlier ones. The routed sizes
// have experts beside the MLP.

#include <algorithm>
#include <cmath>
#include <tuple>

#include "models/gemma.hpp"
#include "models/routed.hpp"

namespace zt {
namespace {

class Gemma4 {
 public:
  explicit Gemma4(Settings& settings) : settings_(settings), decoder_(read_gemma(settings, 262144, 30)) {
    decoder_.attention_scale = 1;
    if (settings.flag("enable_moe_block", false))
      routed_ = read_routed(settings, decoder_, depth(), {"num_experts", 128}, {"top_k_experts", 8},
                            {"moe_intermediate_size", 704});
    settings.refuse("use_bidirectional_attention", R"("vision")", "attention between tokens of text is always causal");
    values_are_keys_ = settings.flag("attention_k_eq_v", false);
    input_width_ = settings.size("hidden_size_per_layer_input", 256, 0, Settings::largest_size / most_layers);
    input_rows_ = settings.size("vocab_size_per_layer_input", 262144, input_width_ > 0 ? decoder_.vocab_size : 0);
    read_layers();
    read_sharing();
  }

  std::optional<Model> build() {
    std::optional<Model> model =
        build_decoder(settings_, decoder_,
                      {std::bind_front(&Gemma4::block, this), std::bind_front(&Gemma4::send_layer_inputs, this)});
    // The published files hold these also for the layers that have no use for them.
    for (std::int64_t layer = first_sharing_; model && layer < depth(); ++layer) {
      model->files.carried.push_back(fmt::format("*layers.{}.self_attn.[kv]_*", layer));
    }
    return model;
  }

 private:
  [[nodiscard]] std::int64_t depth() const { return std::ssize(decoder_.layers); }

  void read_layers() {
    sliding_ = read_layer_types(settings_, decoder_, "sliding_attention", {},
                                [](std::int64_t layer) { return (layer + 1) % 6 != 0; });
    sliding_.back() = false;
    Layer near = decoder_.layers.front();
    Layer far = near;
    near.window = settings_.size("sliding_window", 512);
    far.head_dim = settings_.optional_size("global_head_dim", 512).value_or(near.head_dim);
    if (far.head_dim % 2 != 0 || far.head_dim * decoder_.heads > Settings::largest_size) {
      settings_.complain({"global_head_dim"}, fmt::format("{} must be even, and for all heads together at most {}",
                                                          settings_.show("global_head_dim"), Settings::largest_size));
    }
    const std::optional<std::int64_t> far_heads = settings_.optional_size("num_global_key_value_heads");
    if (values_are_keys_) {
      far.kv_heads = far_heads.value_or(near.kv_heads);
      require_multiple(settings_, "num_attention_heads", decoder_.heads, "num_global_key_value_heads", far.kv_heads);
      if (!far_heads) settings_.record("num_global_key_value_heads", std::to_string(far.kv_heads));
    }
    settings_.assume("rope_parameters.full_attention",
                     R"({"rope_type": "proportional", "partial_rotary_factor": 0.25})");
    for (const auto& [layer, table, base] : {std::tuple(&near, "rope_parameters.sliding_attention", 1e4),
                                             std::tuple(&far, "rope_parameters.full_attention", 1e6)}) {
      layer->query_rotation =
          add_rotation(settings_, decoder_,
                       read_rotary_table(settings_, table, layer->head_dim, decoder_.max_positions, {.base = base}));
    }
    for (std::int64_t index = 0; index < depth(); ++index) {
      decoder_.layers[index] = sliding_[index] ? near : far;
      decoder_.layers[index].index = index;
    }
  }

  void read_sharing() {
    first_sharing_ = depth() - settings_.size("num_kv_shared_layers", 0, 0, depth() - 1);
    const bool wider = settings_.flag("use_double_wide_mlp", false);
    for (std::int64_t index = first_sharing_; index < depth(); ++index) {
      if (wider) decoder_.layers[index].intermediate_size *= 2;
      if (std::count(sliding_.begin(), sliding_.begin() + first_sharing_, sliding_[index]) > 0) continue;
      return settings_.complain(
          {"num_kv_shared_layers", "num_hidden_layers"},
          fmt::format("{} leaves no earlier layer of its type whose keys layer {} could take; lower it",
                      settings_.show("num_kv_shared_layers"), index));
    }
  }

  void send_layer_inputs(const Scope& root, Value embedded) {
    if (input_width_ == 0) return;
    const std::int64_t columns = depth() * input_width_;
    const Value looked_up = embedding(root / "embed_tokens_per_layer", input_rows_, columns,
                                      {.padding_index = decoder_.tokens.padding.value_or(-1)});
    const Value projected = linear(root / "per_layer_model_projection", embedded, columns) *
                            (1 / std::sqrt(static_cast<float>(embedded.columns)));
    const Value normed = decoder_.norm(root / "per_layer_projection_norm", projected, input_width_);
    const Value inputs = (normed + (looked_up * embedding_scale(settings_, input_width_))) * std::sqrt(0.5F);
    for (const Value input : split(inputs, std::vector(depth(), input_width_)))
      layer_inputs_.push_back(root.builder->send(input));
  }

  /// Keys and values pass from each layer that reads them to the next.
  std::pair<Value, Value> keys_and_values(const Scope& module, Value x, const Layer& layer) {
    Builder& builder = *x.builder;
    const bool slides = sliding_[layer.index];
    std::pair<EdgeId, EdgeId>& shared = shared_[slides];
    Value key;
    Value value;
    if (layer.index >= first_sharing_) {
      key = builder.receive(shared.first);
      value = builder.receive(shared.second);
    } else {
      const Value raw = decoder_.into_heads(module / "k_proj", x, layer.kv_heads, layer);
      value = plain_rms_norm(
          values_are_keys_ && !slides ? raw : decoder_.into_heads(module / "v_proj", x, layer.kv_heads, layer),
          decoder_.eps, layer.head_dim);
      key = rotary(decoder_.norm(module / "k_norm", raw, layer.head_dim), layer.query_rotation, layer.head_dim);
    }
    const std::int64_t next = std::find(sliding_.begin() + layer.index + 1, sliding_.end(), slides) - sliding_.begin();
    if (next >= first_sharing_ && next < depth()) shared = {builder.send(key), builder.send(value)};
    return {key, value};
  }

  [[nodiscard]] Value routed_branch(const Routed& routed, const Scope& scope, Value x) const {
    const Scope router = scope / "router";
    const Value scaled = norm(router, x, {.eps = decoder_.eps, .width = x.columns}, "scale") *
                         (1 / std::sqrt(static_cast<float>(x.columns)));
    const Value logits = routed.logits(router / "proj", scaled);
    const ValueId factors = x.builder->weight((router / "per_expert_scale").path, {routed.count}, {.value = 1});
    const Value normed = decoder_.norm(scope / "pre_feedforward_layernorm_2", x);
    return decoder_.norm(scope / "post_feedforward_layernorm_2", routed.apply(scope, normed, logits, {}, factors));
  }

  Value block(const Scope& scope, Value x, const Layer& layer) {
    const Scope module = scope / "self_attn";
    const auto attend = [&](Value normed) {
      const Value raw = decoder_.into_heads(module / "q_proj", normed, decoder_.heads, layer);
      const Value query = decoder_.norm(module / "q_norm", raw, layer.head_dim);
      const auto [key, value] = keys_and_values(module, normed, layer);
      return decoder_.out_of_heads(module / "o_proj", decoder_.attend(query, key, value, layer));
    };
    std::function<Value(Value)> beside_mlp;
    if (routed_) beside_mlp = std::bind_front(&Gemma4::routed_branch, this, *routed_, scope);
    x = sandwich_block(decoder_, scope, x, layer, attend, beside_mlp);
    if (input_width_ > 0) {
      const Value gate = activate(decoder_.activation, linear(scope / "per_layer_input_gate", x, input_width_));
      const Value added =
          linear(scope / "per_layer_projection", gate * x.builder->receive(layer_inputs_[layer.index]), x.columns);
      x = x + decoder_.norm(scope / "post_per_layer_input_norm", added);
    }
    return scale_by(scope / "layer_scalar", x);
  }

  Settings& settings_;
  Decoder decoder_;
  std::optional<Routed> routed_;
  std::vector<bool> sliding_;
  bool values_are_keys_ = false;
  std::int64_t input_width_ = 0;
  std::int64_t input_rows_ = 0;
  std::int64_t first_sharing_ = 0;
  std::vector<EdgeId> layer_inputs_;
  std::map<bool, std::pair<EdgeId, EdgeId>> shared_;  ///< By whether the layers have a window.
};

std::optional<Model> build(Settings& settings) { return Gemma4(settings).build(); }

}  // namespace

const Family gemma4{"gemma4_text", "Gemma4ForCausalLM", build, {"gemma4", "Gemma4ForConditionalGeneration"}};

}  // namespace zt
