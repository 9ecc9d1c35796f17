// Llama 2 and 3, and the models that share their architecture, such as SmolLM2.

#include "models/decoder.hpp"

namespace zt {
namespace {

std::optional<Model> build(Settings& settings) {
  Decoder decoder = read_decoder(
      settings, {.vocab_size = 32000, .intermediate_size = 11008, .max_positions = 2048, .bos_id = 1, .eos_id = 2});
  decoder.qkv_bias = decoder.output_bias = settings.flag("attention_bias", false);
  decoder.mlp_bias = settings.flag("mlp_bias", false);
  settings.pass_on({"pretraining_tp"});
  // Transformers' Llama insists on this even where head_dim is given.
  if (settings.sound()) {
    require_multiple(settings, "hidden_size", decoder.hidden_size, "num_attention_heads", decoder.heads);
  }
  return build_decoder(settings, decoder);
}

}  // namespace

const Family llama{"llama", "LlamaForCausalLM", build};

}  // namespace zt
