// gpt-oss: attention with sinks, and a window in every other layer; experts with biases and a clamped gate.

#include "models/routed.hpp"

namespace zt {
namespace {

std::optional<Model> build(Settings& settings) {
  if (!settings.has("rope_scaling")) {
    settings.assume(
        "rope_parameters",
        R"({"rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096})");
  }
  Decoder decoder = read_decoder(settings, {.vocab_size = 201088,
                                            .hidden_size = 2880,
                                            .intermediate_size = 2880,
                                            .layers = 36,
                                            .max_positions = 131072,
                                            .heads = 64,
                                            .kv_heads = 8,
                                            .head_dim = 64,
                                            .eps = 1e-5,
                                            .rotary = RotaryDefaults{.base = 150000}});
  decoder.sinks = true;
  decoder.qkv_bias = decoder.output_bias = settings.flag("attention_bias", true);
  const std::int64_t window = settings.optional_size("sliding_window", 128).value_or(0);
  const std::vector<bool> sliding =
      read_layer_types(settings, decoder, "sliding_attention", {}, [](std::int64_t layer) { return layer % 2 == 0; });
  for (Layer& layer : decoder.layers) layer.window = sliding[layer.index] ? window : 0;

  Routed routed = read_routed(settings, decoder, std::ssize(decoder.layers), {"num_local_experts", 128},
                              {"num_experts_per_tok", 4}, {"intermediate_size", 2880});
  settings.refuse("swiglu_limit", "7.0", "Transformers always clamps at 7");
  routed.options.gate.limit = 7;
  routed.options.transposed = routed.options.bias = true;
  decoder.mlp = [&](const Scope& module, Value x, const Layer& /*layer*/) {
    return routed.apply(module, x, routed.logits(module / "router", x));
  };
  return build_decoder(settings, decoder);
}

}  // namespace

const Family gpt_oss{
    .type = "gpt_oss", .architecture = "GptOssForCausalLM", .build = build, .stores_experts_transposed = true};

}  // namespace zt
