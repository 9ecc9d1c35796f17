// Qwen3: Qwen2 with each head's query and key normalised in place of the biases.

#include "models/decoder.hpp"

namespace zt {
namespace {

std::optional<Model> build(Settings& settings) {
  Decoder decoder = read_decoder(
      settings,
      {.vocab_size = 151936, .intermediate_size = 22016, .max_positions = 32768, .kv_heads = 32, .head_dim = 128});
  decoder.qk_norm = true;
  decoder.qkv_bias = decoder.output_bias = settings.flag("attention_bias", false);
  read_layer_windows(settings, decoder);
  return build_decoder(settings, decoder);
}

}  // namespace

const Family qwen3{"qwen3", "Qwen3ForCausalLM", build};

}  // namespace zt
