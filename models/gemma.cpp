#include "models/gemma.hpp"

#include <cmath>

#include "support/half.hpp"

namespace zt {

Decoder read_gemma(Settings& settings, std::int64_t vocab_size, std::int64_t layers) {
  Decoder decoder = read_decoder(settings, {.vocab_size = vocab_size,
                                            .hidden_size = 2304,
                                            .intermediate_size = 9216,
                                            .layers = layers,
                                            .max_positions = 131072,
                                            .heads = 8,
                                            .kv_heads = 4,
                                            .head_dim = 256,
                                            .tied = true,
                                            .bos_id = 2,
                                            .eos_id = 1,
                                            .pad_id = 0,
                                            .activation_key = "hidden_activation",
                                            .activation = "gelu_pytorch_tanh",
                                            .rotary = std::nullopt});
  decoder.qkv_bias = decoder.output_bias = settings.flag("attention_bias", false);
  decoder.embedding_scale = embedding_scale(settings, decoder.hidden_size);
  decoder.logit_cap = static_cast<float>(settings.optional_positive("final_logit_softcapping").value_or(0));
  return decoder;
}

float embedding_scale(const Settings& settings, std::int64_t width) {
  const float exact = std::sqrt(static_cast<float>(width));
  const DType dtype = settings.config().precision.dtype;
  if (dtype == DType::bf16) return from_bf16(to_bf16(exact));
  return dtype == DType::f16 ? from_f16(to_f16(exact)) : exact;
}

Value sandwich_block(const Decoder& decoder, const Scope& block, Value x, const Layer& layer,
                     const std::function<Value(Value)>& attention, const std::function<Value(Value)>& beside_mlp) {
  x = x + decoder.norm(block / "post_attention_layernorm", attention(decoder.norm(block / "input_layernorm", x)));
  Value fed = decoder.gated_mlp(block / "mlp", decoder.norm(block / "pre_feedforward_layernorm", x), layer);
  if (beside_mlp) fed = decoder.norm(block / "post_feedforward_layernorm_1", fed) + beside_mlp(x);
  return x + decoder.norm(block / "post_feedforward_layernorm", fed);
}

}  // namespace zt
