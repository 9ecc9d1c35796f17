// Mixtral: Mistral with routed experts in place of the MLP.

#include "models/routed.hpp"

namespace zt {
namespace {

std::optional<Model> build(Settings& settings) {
  Decoder decoder = read_decoder(settings, {.vocab_size = 32000,
                                            .intermediate_size = 14336,
                                            .max_positions = 131072,
                                            .kv_heads = 8,
                                            .eps = 1e-5,
                                            .bos_id = 1,
                                            .eos_id = 2,
                                            .rotary = RotaryDefaults{.base = 1e6}});
  const std::int64_t window = settings.optional_size("sliding_window").value_or(0);
  for (Layer& layer : decoder.layers) layer.window = window;
  if (settings.probability("router_jitter_noise", 0) > 0) {
    settings.complain({"router_jitter_noise"},
                      settings.show("router_jitter_noise") + " is not supported; set model.router_jitter_noise = 0");
  }
  const Routed routed = read_routed(settings, decoder, std::ssize(decoder.layers), {"num_local_experts", 8},
                                    {"num_experts_per_tok", 2}, {"intermediate_size", 14336});
  decoder.mlp = [&](const Scope& module, Value x, const Layer& /*layer*/) {
    return routed.apply(module, x, routed.logits(module / "gate", x));
  };
  std::optional<Model> model = build_decoder(settings, decoder);
  if (model) model->files.other_prefixes = model->files.usual_prefixes = {{".mlp.", ".block_sparse_moe."}};
  return with_sliced_experts(std::move(model), /*usually=*/true, {"w1", "w3", "w2"});
}

}  // namespace

const Family mixtral{"mixtral", "MixtralForCausalLM", build};

}  // namespace zt
