// SmolLM3: Llama with no rotary in every fourth layer.

#include "models/decoder.hpp"

namespace zt {
namespace {

std::optional<Model> build(Settings& settings) {
  Decoder decoder = read_decoder(settings, {.vocab_size = 128256,
                                            .hidden_size = 2048,
                                            .intermediate_size = 11008,
                                            .layers = 36,
                                            .max_positions = 32768,
                                            .heads = 16,
                                            .kv_heads = 4,
                                            .tied = true,
                                            .bos_id = 128000,
                                            .eos_id = 128001,
                                            .pad_id = 128004,
                                            .rotary = RotaryDefaults{.base = 2e6}});
  decoder.qkv_bias = decoder.output_bias = settings.flag("attention_bias", false);
  decoder.mlp_bias = settings.flag("mlp_bias", false);
  const std::int64_t interval = settings.size("no_rope_layer_interval", 4);
  if (settings.is_inline("no_rope_layer_interval")) settings.disinherit("no_rope_layers");
  // In spite of its name, a 1 says that the layer has rotary.
  const std::vector<double> listed = settings.numbers("no_rope_layers");
  if (!listed.empty() && listed.size() < decoder.layers.size()) {
    settings.complain({"no_rope_layers", "num_hidden_layers"},
                      fmt::format("{} has {} entries, but {}", settings.name_of("no_rope_layers"), listed.size(),
                                  settings.show("num_hidden_layers")));
    return std::nullopt;
  }
  const auto lacks_rotary = [&](std::int64_t layer) {
    return listed.empty() ? (layer + 1) % interval == 0 : listed[layer] == 0;
  };
  const bool slides = settings.flag("use_sliding_window", false);
  const std::int64_t window = settings.optional_size("sliding_window").value_or(0);
  const std::vector<bool> sliding =
      read_layer_types(settings, decoder, "sliding_attention",
                       {"use_sliding_window", "sliding_window", "no_rope_layers", "no_rope_layer_interval"},
                       [&](std::int64_t layer) { return slides && lacks_rotary(layer); });
  for (Layer& layer : decoder.layers) {
    if (lacks_rotary(layer.index)) layer.query_rotation = layer.key_rotation = {};
    if (sliding[layer.index]) layer.window = window;
  }
  return build_decoder(settings, decoder);
}

}  // namespace

const Family smollm3{"smollm3", "SmolLM3ForCausalLM", build};

}  // namespace zt
