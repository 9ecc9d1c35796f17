#include "models/decoder.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

namespace zt {
namespace {

void read_heads(Settings& settings, const DecoderDefaults& defaults, Decoder& decoder, Layer& layer) {
  decoder.heads = settings.size("num_attention_heads", defaults.heads);
  layer.kv_heads = settings.optional_size("num_key_value_heads", defaults.kv_heads).value_or(decoder.heads);
  const std::optional<std::int64_t> head_dim = settings.optional_size("head_dim", defaults.head_dim);
  layer.head_dim = head_dim.value_or(decoder.hidden_size / decoder.heads);
  if (!settings.sound()) return;

  require_multiple(settings, "num_attention_heads", decoder.heads, "num_key_value_heads", layer.kv_heads);
  if (!head_dim && decoder.hidden_size % decoder.heads != 0) {
    require_multiple(settings, "hidden_size", decoder.hidden_size, "num_attention_heads", decoder.heads);
  } else if (layer.head_dim % 2 != 0 || layer.head_dim * decoder.heads > Settings::largest_size) {
    settings.complain(
        {"head_dim", "hidden_size", "num_attention_heads"},
        fmt::format("{} heads of head_dim {} cannot be built: rotary needs an even head_dim, and their product may be "
                    "at most {}; change model.head_dim, model.hidden_size or model.num_attention_heads",
                    decoder.heads, layer.head_dim, Settings::largest_size));
  }
  // Not every version of Transformers takes a null for these.
  if (!head_dim) settings.record("head_dim", std::to_string(layer.head_dim));
  if (!settings.has("num_key_value_heads")) settings.record("num_key_value_heads", std::to_string(layer.kv_heads));
}

/// The parts of a larger model that come and go unchanged, and where its files may have the language model's.
void describe_whole(FileNames& files) {
  files.carried.insert(files.carried.end(), {"*visual.*", "*vision_tower.*", "*audio_tower.*",
                                             "*multi_modal_projector.*", "*embed_vision.*", "*embed_audio.*"});
  files.other_prefixes = {{"model.language_model.", "language_model.model."},
                          {"model.language_model.", "language_model."},
                          {"model.language_model.", "model.language_model.model."},
                          {"lm_head.", "language_model.lm_head."}};
}

}  // namespace

Value Decoder::norm(const Scope& module, Value x, std::int64_t width) const {
  return zt::norm(module, x, {.eps = eps, .width = width > 0 ? width : x.columns, .offset = norm_offset});
}

Value Decoder::into_heads(const Scope& module, Value x, std::int64_t count, const Layer& layer) const {
  return linear(module, x, count * layer.head_dim, {.bias = qkv_bias, .cut = CutBy::output});
}

Value Decoder::out_of_heads(const Scope& module, Value attended) const {
  return linear(module, attended, hidden_size, {.bias = output_bias, .cut = CutBy::input});
}

Value Decoder::attend(Value query, Value key, Value value, const Layer& layer, ValueId sink_scores) const {
  if (layer.query_rotation) query = rotary(query, layer.query_rotation, layer.head_dim);
  if (layer.key_rotation) key = rotary(key, layer.key_rotation, layer.head_dim);
  const float scale = attention_scale.value_or(1 / std::sqrt(static_cast<float>(layer.head_dim)));
  return attention(query, key, value, {layer.head_dim, layer.window, scale, attention_dropout, sink_scores});
}

Value Decoder::self_attention(const Scope& module, Value x, const Layer& layer) const {
  Value query = into_heads(module / "q_proj", x, heads, layer);
  Value key = into_heads(module / "k_proj", x, layer.kv_heads, layer);
  const Value value = into_heads(module / "v_proj", x, layer.kv_heads, layer);
  if (qk_norm) {
    query = norm(module / "q_norm", query, layer.head_dim);
    key = norm(module / "k_norm", key, layer.head_dim);
  }
  const ValueId sink_scores =
      sinks ? x.builder->weight((module / "sinks").path, {heads}, {Initializer::Kind::normal, deviation}) : ValueId();
  return out_of_heads(module / "o_proj", attend(query, key, value, layer, sink_scores));
}

Value Decoder::gated_mlp(const Scope& module, Value x, std::int64_t width, std::optional<Value> share) const {
  const LinearOptions options{.bias = mlp_bias, .cut = CutBy::output};
  const Value gate = linear(module / "gate_proj", x, width, options);
  const Value up = linear(module / "up_proj", x, width, options);
  Value opened = activate(activation, gate) * up;
  if (share) opened = opened * pick(*share, width, {1, 1, {{{0, 0, 1}}}});
  return linear(module / "down_proj", opened, x.columns, {.bias = mlp_bias, .cut = CutBy::input});
}

Value Decoder::add_mlp(const Scope& block, Value x, const Layer& layer) const {
  const Value normed = norm(block / "post_attention_layernorm", x);
  return x + ((mlp ? mlp(block / "mlp", normed, layer) : gated_mlp(block / "mlp", normed, layer)) * branch_scale);
}

Decoder read_decoder(Settings& settings, const DecoderDefaults& defaults) {
  Decoder decoder;
  Layer layer;
  decoder.hidden_size = settings.size("hidden_size", defaults.hidden_size);
  read_heads(settings, defaults, decoder, layer);
  decoder.vocab_size = settings.size("vocab_size", defaults.vocab_size);
  layer.intermediate_size = settings.size("intermediate_size", defaults.intermediate_size);
  const std::int64_t layers = settings.size("num_hidden_layers", defaults.layers, 1, most_layers);
  decoder.activation = read_activation(settings, defaults.activation_key, defaults.activation);
  decoder.eps = static_cast<float>(settings.positive("rms_norm_eps", defaults.eps));
  decoder.deviation = static_cast<float>(settings.positive("initializer_range", 0.02));
  decoder.attention_dropout = settings.probability("attention_dropout", 0);
  decoder.tied = settings.flag("tie_word_embeddings", defaults.tied);
  decoder.max_positions = settings.size("max_position_embeddings", defaults.max_positions);
  if (defaults.rotary) {
    const RotarySettings rotary = read_rotary(settings, layer.head_dim, decoder.max_positions, *defaults.rotary);
    layer.query_rotation = layer.key_rotation = add_rotation(settings, decoder, rotary);
    decoder.unscaled = rotary.unscaled;
  }
  decoder.tokens = read_special_tokens(settings, decoder.vocab_size, defaults.bos_id, defaults.eos_id, defaults.pad_id);
  for (; layer.index < layers; ++layer.index) decoder.layers.push_back(layer);
  return decoder;
}

RotationId add_rotation(Settings& settings, Decoder& decoder, const RotarySettings& rotary) {
  const std::int64_t length = settings.config().data.sequence_length;
  if (rotary.longest_sequence > 0 && length > rotary.longest_sequence) {
    settings.complain({"rope_parameters.rope_type"},
                      fmt::format("dynamic rotary scaling is not supported beyond {}, and data.sequence_length is {}; "
                                  "shorten the sequence, or use linear or yarn scaling",
                                  settings.show("max_position_embeddings"), length));
  }
  decoder.longest_sequence = std::max(decoder.longest_sequence, rotary.longest_sequence);
  return decoder.rotations.add(rotary.rotation);
}

std::vector<bool> read_layer_types(Settings& settings, const Decoder& decoder, const std::string& other,
                                   const std::vector<std::string>& derived_from,
                                   const std::function<bool(std::int64_t)>& usual) {
  // Transformers derives layer_types from those keys and then saves it, so it is stale once one of them changes.
  if (std::ranges::any_of(derived_from, [&](const std::string& key) { return settings.is_inline(key); }))
    settings.disinherit("layer_types");
  std::vector<std::string> types = settings.choices("layer_types", {"full_attention", other});
  if (types.size() > decoder.layers.size() && settings.is_inline("num_hidden_layers") &&
      !settings.is_inline("layer_types")) {
    types.resize(decoder.layers.size());
    settings.record("layer_types", fmt::format("{}", types));
  }
  if (!types.empty() && types.size() != decoder.layers.size()) {
    settings.complain({"layer_types", "num_hidden_layers"},
                      fmt::format("{} has {} entries, but {}", settings.name_of("layer_types"), types.size(),
                                  settings.show("num_hidden_layers")));
    types.clear();
  }
  std::vector<bool> is_other(decoder.layers.size());
  for (const Layer& layer : decoder.layers)
    is_other[layer.index] = types.empty() ? usual(layer.index) : types[layer.index] == other;
  return is_other;
}

void read_layer_windows(Settings& settings, Decoder& decoder) {
  const bool slides = settings.flag("use_sliding_window", false);
  const std::int64_t window = settings.optional_size("sliding_window", 4096).value_or(0);
  const std::int64_t full_layers = settings.size("max_window_layers", 28, 0);
  if (!slides && window > 0 && settings.is_inline("sliding_window")) {
    settings.complain({"sliding_window"},
                      settings.show("sliding_window") + " has no effect unless model.use_sliding_window = true");
  }
  const std::vector<bool> sliding =
      read_layer_types(settings, decoder, "sliding_attention",
                       {"num_hidden_layers", "use_sliding_window", "sliding_window", "max_window_layers"},
                       [&](std::int64_t layer) { return layer >= full_layers; });
  for (Layer& layer : decoder.layers) layer.window = slides && sliding[layer.index] ? window : 0;
}

std::optional<Model> build_decoder(const Settings& settings, const Decoder& decoder, const DecoderParts& parts) {
  if (!settings.sound()) return std::nullopt;
  const auto usual_block = [&](const Scope& block, Value x, const Layer& layer) {
    x = x + (decoder.self_attention(block / "self_attn", decoder.norm(block / "input_layernorm", x), layer) *
             decoder.branch_scale);
    return decoder.add_mlp(block, x, layer);
  };
  Builder builder(decoder.deviation);
  const Scope root = builder.scope(settings.is_text_config() ? "model.language_model" : "model");
  const Scope table = root / "embed_tokens";

  builder.begin_unit("embedding");
  const Value embedded = embedding(table, decoder.vocab_size, decoder.hidden_size,
                                   {.padding_index = decoder.tokens.padding.value_or(-1)}) *
                         decoder.embedding_scale;
  if (parts.beside_embedding) parts.beside_embedding(root, embedded);
  builder.end_unit(embedded);
  for (const Layer& layer : decoder.layers) {
    const Value x = builder.begin_unit("block " + std::to_string(layer.index));
    const Scope block = root / "layers" / layer.index;
    builder.end_unit(parts.block ? parts.block(block, x, layer) : usual_block(block, x, layer));
  }
  // Scaling what the logits are made from is the same as scaling them, and far less work.
  const Value x = decoder.norm(root / "norm", builder.begin_unit("head")) * decoder.logit_scale;
  cross_entropy(
      linear(decoder.tied ? table : builder.scope("lm_head"), x, decoder.vocab_size, {.cut = CutBy::vocabulary}),
      decoder.logit_cap);

  Model model = std::move(builder).finish();
  model.rotations = decoder.rotations;
  model.longest_sequence = decoder.longest_sequence;
  model.trained_length = decoder.max_positions;
  model.logit_cap = decoder.logit_cap;
  model.vocab_size = decoder.vocab_size;
  model.hidden_size = decoder.hidden_size;
  model.eos_ids = decoder.tokens.eos;
  model.files = {.base = "model.",
                 .embedding = table.path + ".weight",
                 .stale = {"rotary_emb.inv_freq", "position_ids"},
                 .depth_keys = {"num_hidden_layers"}};
  if (settings.is_text_config()) describe_whole(model.files);
  return model;
}

}  // namespace zt
