// Ministral 3: Mistral with YaRN, and with queries that grow beyond the original context.

#include "models/decoder.hpp"

namespace zt {
namespace {

std::optional<Model> build(Settings& settings) {
  if (!settings.has("rope_scaling")) {
    settings.assume("rope_parameters", R"({"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0,
        "mscale_all_dim": 1.0, "original_max_position_embeddings": 16384})");
  }
  settings.pass_on({"rope_parameters.max_position_embeddings"});
  Decoder decoder = read_decoder(settings, {.vocab_size = 131072,
                                            .intermediate_size = 14336,
                                            .layers = 34,
                                            .max_positions = 262144,
                                            .kv_heads = 8,
                                            .head_dim = 128,
                                            .eps = 1e-5,
                                            .bos_id = 1,
                                            .eos_id = 2,
                                            .pad_id = 11,
                                            .rotary = RotaryDefaults{.grows = true}});
  Rotation steady = decoder.rotations.front();
  steady.growth = 0;
  const RotationId for_keys = decoder.rotations.add(steady);
  const std::int64_t window = settings.optional_size("sliding_window").value_or(0);
  for (Layer& layer : decoder.layers) {
    layer.key_rotation = for_keys;
    layer.window = window;
  }
  return build_decoder(settings, decoder);
}

}  // namespace

const Family ministral3{"ministral3", "Ministral3ForCausalLM", build, {"mistral3", "Mistral3ForConditionalGeneration"}};

}  // namespace zt
