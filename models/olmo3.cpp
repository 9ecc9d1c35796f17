// OLMo 3: norms after each branch and over all heads of q and k, and a sliding window in three layers of four.

#include <algorithm>

#include "models/decoder.hpp"

namespace zt {
namespace {

Value olmo_block(const Decoder& decoder, const Scope& block, Value x, const Layer& layer) {
  const Scope module = block / "self_attn";
  const auto project = [&](const char* name, std::int64_t heads) {
    return decoder.into_heads(module / name, x, heads, layer);
  };
  const Value query = decoder.norm(module / "q_norm", project("q_proj", decoder.heads));
  const Value key = decoder.norm(module / "k_norm", project("k_proj", layer.kv_heads));
  const Value attended = decoder.attend(query, key, project("v_proj", layer.kv_heads), layer);
  x = x + decoder.norm(block / "post_attention_layernorm", decoder.out_of_heads(module / "o_proj", attended));
  return x + decoder.norm(block / "post_feedforward_layernorm", decoder.gated_mlp(block / "mlp", x, layer));
}

std::optional<Model> build(Settings& settings) {
  Decoder decoder = read_decoder(settings, {.vocab_size = 50304,
                                            .intermediate_size = 11008,
                                            .max_positions = 2048,
                                            .eps = 1e-5,
                                            .eos_id = 50279,
                                            .pad_id = 1});
  decoder.qkv_bias = decoder.output_bias = settings.flag("attention_bias", false);
  const std::int64_t window = settings.optional_size("sliding_window", 4096).value_or(0);
  const std::vector<bool> sliding = read_layer_types(settings, decoder, "sliding_attention", {},
                                                     [](std::int64_t layer) { return (layer + 1) % 4 != 0; });
  // A config means what it meant to the Transformers that wrote it, and the published ones are from version 4.
  const bool scales_windows =
      settings.flag("rope_scaling_in_windows", !settings.value_of("transformers_version").starts_with("\"4."));
  const bool matters = settings.has("rope_scaling") && std::ranges::count(sliding, true) > 0;
  const RotationId in_windows = matters && !scales_windows ? decoder.rotations.add(decoder.unscaled) : RotationId(0);
  for (Layer& layer : decoder.layers) {
    if (!sliding[layer.index]) continue;
    layer.window = window;
    layer.query_rotation = layer.key_rotation = in_windows;
  }
  std::optional<Model> model = build_decoder(settings, decoder, {std::bind_front(olmo_block, std::cref(decoder))});
  if (model && matters && !settings.is_inline("rope_scaling_in_windows")) {
    model->notices.push_back(fmt::format(
        "OLMo 3's layers with a window have rotary scaling in Transformers 5.9, and none in Transformers 4 or vLLM; "
        "this run has {}, so to serve it with the other, set model.rope_scaling_in_windows = {}",
        scales_windows ? "it" : "none", !scales_windows));
  }
  return model;
}

}  // namespace

const Family olmo3{"olmo3", "Olmo3ForCausalLM", build};

}  // namespace zt
