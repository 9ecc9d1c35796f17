// DeepSeek-V3: attention through narrow latents, a sigmoid router that chooses within groups, and shared experts.

#include <algorithm>
#include <cmath>

#include "models/routed.hpp"

namespace zt {
namespace {

struct Latents {
  std::optional<std::int64_t> query_rank;
  std::int64_t key_rank = 0;
  std::int32_t turned = 0;  ///< Of a head's features; they are the same in every head's key.
  std::int32_t still = 0;
  std::int32_t value = 0;
  bool interleaved = true;
  bool bias = false;

  /// Attention has one size of head, so the smaller are filled up with zeros.
  [[nodiscard]] std::int32_t head() const { return std::max(turned + still, value); }

  /// Rotary turns a head's first features, pairing their two halves. Queries and keys may be in any one order.
  [[nodiscard]] Picking turned_first(std::int32_t width, std::int32_t still_ones) const {
    const std::int32_t pairs = turned / 2;
    const std::int32_t step = interleaved ? 2 : 1;
    return {width,
            head(),
            {{{still_ones, 0, pairs, step},
              {still_ones + (interleaved ? 1 : pairs), pairs, pairs, step},
              {0, turned, still_ones}}}};
  }
};

Value latent_attention(const Scope& module, Value x, const Decoder& decoder, const Latents& sizes, const Layer& layer) {
  constexpr float eps = 1e-6F;
  const std::int64_t heads = decoder.heads;
  const auto widen = [&](const char* name, Value latent, std::int64_t width) {
    return linear(module / name, latent, heads * width, {.cut = CutBy::output});
  };
  const std::int32_t query_width = sizes.still + sizes.turned;
  const Value query =
      sizes.query_rank ? widen("q_b_proj",
                               rms_norm(module / "q_a_layernorm",
                                        linear(module / "q_a_proj", x, *sizes.query_rank, {.bias = sizes.bias}), eps),
                               query_width)
                       : widen("q_proj", x, query_width);
  const std::vector<Value> latents =
      split(linear(module / "kv_a_proj_with_mqa", x, sizes.key_rank + sizes.turned, {.bias = sizes.bias}),
            {sizes.key_rank, sizes.turned});
  const std::int32_t pair_width = sizes.still + sizes.value;
  const Value pairs = widen("kv_b_proj", rms_norm(module / "kv_a_layernorm", latents[0], eps), pair_width);
  const Value own_key = pick(pairs, heads, {pair_width, sizes.head(), {{{0, sizes.turned, sizes.still}}}});
  const Value key = own_key + pick(latents[1], heads, sizes.turned_first(sizes.turned, 0));
  const Value value = pick(pairs, heads, {pair_width, sizes.head(), {{{sizes.still, 0, sizes.value}}}});
  const Value attended =
      decoder.attend(pick(query, heads, sizes.turned_first(query_width, sizes.still)), key, value, layer);
  return decoder.out_of_heads(module / "o_proj",
                              pick(attended, heads, {sizes.head(), sizes.value, {{{0, 0, sizes.value}}}}));
}

Latents read_latents(Settings& settings) {
  const auto width = [&](const char* key, std::int64_t usual) {
    return static_cast<std::int32_t>(settings.size(key, usual, 1, 4096));
  };
  const Latents sizes{settings.optional_size("q_lora_rank", 1536),
                      settings.size("kv_lora_rank", 512),
                      width("qk_rope_head_dim", 64),
                      width("qk_nope_head_dim", 128),
                      width("v_head_dim", 128),
                      settings.flag("rope_interleave", true),
                      settings.flag("attention_bias", false)};
  // That is what it means to Transformers, and so to rotary.
  settings.record("head_dim", std::to_string(sizes.turned));
  settings.disinherit("qk_head_dim");
  return sizes;
}

void read_groups(Settings& settings, Routed& routed) {
  Router& router = routed.router;
  router.sigmoid = true;
  router.normalises = settings.flag("norm_topk_prob", true);
  router.scale = static_cast<float>(settings.positive("routed_scaling_factor", 2.5));
  router.groups = static_cast<int>(settings.size("n_group", 8, 1, Router::most_groups));
  router.open_groups = static_cast<int>(settings.size("topk_group", 4, 1, Router::most_groups));
  require_multiple(settings, "n_routed_experts", routed.count, "n_group", router.groups);
  const std::int64_t size = routed.count / router.groups;
  if (router.open_groups > router.groups || size < 2 || size * router.open_groups < router.chosen) {
    settings.complain(
        {"topk_group", "n_group", "n_routed_experts"},
        fmt::format("{} must be at most {}, each group needs two experts, and those groups must hold {}",
                    settings.show("topk_group"), settings.show("n_group"), settings.show("num_experts_per_tok")));
  }
  settings.refuse("scoring_func", R"("sigmoid")", "the router's scores are sigmoids");
  settings.refuse("topk_method", R"("noaux_tc")", "a group counts for its best two experts");
  settings.refuse("moe_layer_freq", "1", "every layer after the dense ones has experts");
}

std::optional<Model> build(Settings& settings) {
  const Latents sizes = read_latents(settings);
  Decoder decoder = read_decoder(settings, {.vocab_size = 129280,
                                            .hidden_size = 7168,
                                            .intermediate_size = 18432,
                                            .layers = 61,
                                            .max_positions = 4096,
                                            .heads = 128,
                                            .bos_id = 0,
                                            .eos_id = 1});
  if (decoder.layers.front().kv_heads != decoder.heads) {
    settings.complain({"num_key_value_heads"},
                      settings.show("num_key_value_heads") + " must equal " + settings.show("num_attention_heads"));
  }
  decoder.output_bias = sizes.bias;
  for (Layer& layer : decoder.layers) layer.head_dim = sizes.head();
  double sharpening = 1;
  if (settings.has("rope_parameters.mscale_all_dim")) {
    sharpening += 0.1 * settings.positive("rope_parameters.mscale_all_dim", 1) *
                  std::log(std::max(settings.positive("rope_parameters.factor", 1), 1.0));
  }
  decoder.attention_scale = static_cast<float>(sharpening * sharpening / std::sqrt(sizes.turned + sizes.still));

  const std::int64_t depth = std::ssize(decoder.layers);
  const std::int64_t dense = settings.size("first_k_dense_replace", 3, 0);
  Routed routed = read_routed(settings, decoder, depth - dense, {"n_routed_experts", 256}, {"num_experts_per_tok", 8},
                              {"moe_intermediate_size", 2048});
  read_groups(settings, routed);
  const std::int64_t shared = settings.size("n_shared_experts", 1, 1, 64);
  decoder.mlp = [&](const Scope& module, Value x, const Layer& layer) {
    if (layer.index < dense) return decoder.gated_mlp(module, x, layer);
    const ValueId bias = x.builder->buffer((module / "gate.e_score_correction_bias").path, {routed.count}, {});
    x.builder->model().parameters.back().is_fp32 = true;
    const Value chosen = routed.apply(module, x, routed.logits(module / "gate", x), bias);
    return chosen + decoder.gated_mlp(module / "shared_experts", x, shared * routed.options.width);
  };
  const auto block = [&](const Scope& scope, Value x, const Layer& layer) {
    x = x + latent_attention(scope / "self_attn", decoder.norm(scope / "input_layernorm", x), decoder, sizes, layer);
    return decoder.add_mlp(scope, x, layer);
  };
  // The layers that predict further tokens follow the last.
  if (settings.is_inline("num_hidden_layers")) settings.record("num_nextn_predict_layers", "0");
  const std::int64_t further = settings.size("num_nextn_predict_layers", 0, 0, 64);
  std::optional<Model> model = build_decoder(settings, decoder, {block});
  for (std::int64_t layer = depth; model && layer < depth + further; ++layer)
    model->files.carried.push_back(fmt::format("model.layers.{}.*", layer));
  return with_sliced_experts(std::move(model), /*usually=*/true);
}

}  // namespace

const Family deepseek_v3{
    .type = "deepseek_v3", .architecture = "DeepseekV3ForCausalLM", .build = build, .lora_target = "kv_b_proj"};

}  // namespace zt
