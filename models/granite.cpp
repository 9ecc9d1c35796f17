// Granite 3: Llama with a multiplier on the embedding, the attention scores, each branch and the logits.

#include "models/decoder.hpp"

namespace zt {
namespace {

std::optional<Model> build(Settings& settings) {
  Decoder decoder = read_decoder(
      settings, {.vocab_size = 32000, .intermediate_size = 11008, .max_positions = 2048, .bos_id = 1, .eos_id = 2});
  decoder.qkv_bias = decoder.output_bias = settings.flag("attention_bias", false);
  decoder.mlp_bias = settings.flag("mlp_bias", false);
  decoder.embedding_scale = static_cast<float>(settings.positive("embedding_multiplier", 1));
  decoder.attention_scale = static_cast<float>(settings.positive("attention_multiplier", 1));
  decoder.branch_scale = static_cast<float>(settings.positive("residual_multiplier", 1));
  decoder.logit_scale = static_cast<float>(1 / settings.positive("logits_scaling", 1));
  return build_decoder(settings, decoder);
}

}  // namespace

const Family granite{"granite", "GraniteForCausalLM", build};

}  // namespace zt
