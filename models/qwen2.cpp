// Qwen2 and Qwen2.5: Llama with biases on q, k and v, and optionally a sliding window in the later layers.

#include "models/decoder.hpp"

namespace zt {
namespace {

std::optional<Model> build(Settings& settings) {
  Decoder decoder = read_decoder(
      settings, {.vocab_size = 151936, .intermediate_size = 22016, .max_positions = 32768, .kv_heads = 32});
  decoder.qkv_bias = true;
  read_layer_windows(settings, decoder);
  return build_decoder(settings, decoder);
}

}  // namespace

const Family qwen2{"qwen2", "Qwen2ForCausalLM", build};

}  // namespace zt
