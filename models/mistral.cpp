// Mistral: Llama without biases, and with a sliding window in every layer.

#include "models/decoder.hpp"

namespace zt {
namespace {

std::optional<Model> build(Settings& settings) {
  Decoder decoder = read_decoder(settings, {.vocab_size = 32000,
                                            .intermediate_size = 14336,
                                            .max_positions = 131072,
                                            .kv_heads = 8,
                                            .bos_id = 1,
                                            .eos_id = 2});
  const std::int64_t window = settings.optional_size("sliding_window", 4096).value_or(0);
  for (Layer& layer : decoder.layers) layer.window = window;
  settings.refuse("layer_types", "null", "it makes the model a Ministral, which is another architecture");
  return build_decoder(settings, decoder);
}

}  // namespace

const Family mistral{"mistral", "MistralForCausalLM", build, {"mistral3", "Mistral3ForConditionalGeneration"}};

}  // namespace zt
