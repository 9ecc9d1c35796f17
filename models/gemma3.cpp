// Gemma 3: four (1 + w) norms in a block, and five layers with a window and a rotary base of their own to each without.

#include <cmath>

#include "models/gemma.hpp"

namespace zt {
namespace {

std::optional<Model> build(Settings& settings) {
  Decoder decoder = read_gemma(settings, 262208, 26);
  decoder.norm_offset = 1;
  decoder.qk_norm = true;
  decoder.attention_scale = static_cast<float>(1 / std::sqrt(settings.size("query_pre_attn_scalar", 256)));
  settings.refuse("attn_logit_softcapping", "null", "attention scores are not capped");
  settings.refuse("use_bidirectional_attention", "false", "attention is always causal");
  if (settings.is_text_config())
    settings.refuse("final_logit_softcapping", "null", "Transformers would not apply it to this model");

  // Transformers 4 has three keys where version 5 has two tables. Both are recorded.
  const std::string full = "rope_parameters.full_attention";
  const std::string local = "rope_parameters.sliding_attention";
  settings.rename("rope_scaling.type", "rope_scaling.rope_type");
  settings.rename("rope_scaling", full);
  settings.rename("rope_theta", full + ".rope_theta");
  settings.rename("rope_local_base_freq", local + ".rope_theta");
  const auto rotation = [&](const std::string& table, double base) {
    return add_rotation(
        settings, decoder,
        read_rotary_table(settings, table, decoder.layers.front().head_dim, decoder.max_positions, {.base = base}));
  };
  const RotationId far = rotation(full, 1e6);
  const RotationId near = rotation(local, 1e4);
  settings.record("rope_theta", settings.value_of(full + ".rope_theta"));
  settings.record("rope_local_base_freq", settings.value_of(local + ".rope_theta"));
  settings.record("rope_scaling", settings.value_of(full + ".rope_type") == R"("default")"
                                      ? "null"
                                      : settings.value_of(full, "rope_theta"));

  const std::int64_t window = settings.optional_size("sliding_window", 4096).value_or(0);
  const std::int64_t pattern = settings.size("sliding_window_pattern", 6);
  const std::vector<bool> sliding = read_layer_types(settings, decoder, "sliding_attention", {"sliding_window_pattern"},
                                                     [&](std::int64_t layer) { return (layer + 1) % pattern != 0; });
  for (Layer& layer : decoder.layers) {
    layer.window = sliding[layer.index] ? window : 0;
    layer.query_rotation = layer.key_rotation = sliding[layer.index] ? near : far;
  }
  return build_decoder(settings, decoder, {[&](const Scope& block, Value x, const Layer& layer) {
                         return sandwich_block(decoder, block, x, layer, [&](Value normed) {
                           return decoder.self_attention(block / "self_attn", normed, layer);
                         });
                       }});
}

}  // namespace

const Family gemma3{"gemma3_text", "Gemma3ForCausalLM", build, {"gemma3", "Gemma3ForConditionalGeneration"}};

}  // namespace zt
