// Qwen3-MoE: Qwen3 with routed experts in place of the MLP, in all layers or in some.

#include <algorithm>

#include "models/routed.hpp"

namespace zt {
namespace {

std::optional<Model> build(Settings& settings) {
  Decoder decoder = read_decoder(settings, {.vocab_size = 151936,
                                            .hidden_size = 2048,
                                            .intermediate_size = 6144,
                                            .layers = 24,
                                            .max_positions = 32768,
                                            .kv_heads = 4});
  decoder.qk_norm = true;
  decoder.qkv_bias = decoder.output_bias = settings.flag("attention_bias", false);
  const bool slides = settings.flag("use_sliding_window", false);
  const std::int64_t window = settings.optional_size("sliding_window", 4096).value_or(0);
  for (Layer& layer : decoder.layers) layer.window = slides ? window : 0;

  const std::int64_t step = settings.size("decoder_sparse_step", 1);
  const std::vector<double> dense = settings.numbers("mlp_only_layers");
  const auto is_routed = [&](const Layer& layer) {
    return (layer.index + 1) % step == 0 && std::ranges::count(dense, layer.index) == 0;
  };
  Routed routed = read_routed(settings, decoder, std::ranges::count_if(decoder.layers, is_routed), {"num_experts", 128},
                              {"num_experts_per_tok", 8}, {"moe_intermediate_size", 768});
  routed.router.normalises = settings.flag("norm_topk_prob", false);
  decoder.mlp = [&](const Scope& module, Value x, const Layer& layer) {
    return is_routed(layer) ? routed.apply(module, x, routed.logits(module / "gate", x))
                            : decoder.gated_mlp(module, x, layer);
  };
  return with_sliced_experts(build_decoder(settings, decoder), /*usually=*/true);
}

}  // namespace

const Family qwen3_moe{"qwen3_moe", "Qwen3MoeForCausalLM", build};

}  // namespace zt
