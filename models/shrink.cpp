// A model as narrow as it can be while it takes the same kernels. It keeps its layers, since a job's partition and its
// frozen and adapted weights are given by layer, and the size of its heads, which decides attention's route.

#include <nlohmann/json.hpp>

#include "models/models.hpp"
#include "support/json.hpp"

namespace zt {

void shrink_model(const Model& model, std::int64_t longest_window, ModelConfig& config) {
  constexpr std::int64_t heads = 2;
  const Json whole = parse_json(model.config_json, "config.json");
  const Json real = whole.value("text_config", whole);
  const auto set = [&](const char* key, const Json& value) {
    if (real.contains(key)) config.keys[key] = value.dump();
  };
  const auto size = [&](const char* key) { return real.at(key).get<std::int64_t>(); };
  // These would lie outside the vocabulary, or are GPT-2's other names for the keys below.
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id", "hidden_size", "num_attention_heads"}) {
    config.keys.erase(key);
  }
  set("vocab_size", 512 + (model.vocab_size % 8));
  // Large enough for attention to matter, so that every tensor gets a gradient well above the rounding.
  set("initializer_range", 0.05);
  if (real.contains("n_embd")) {
    set("n_embd", size("n_embd") / size("n_head") * heads);
    set("n_head", heads);
    set("n_inner", 176);
    return;
  }
  set("hidden_size", 64);
  set("intermediate_size", 176);
  set("head_dim", size("head_dim"));
  set("num_attention_heads", heads);
  set("num_key_value_heads", size("num_key_value_heads") < size("num_attention_heads") ? 1 : heads);
  set("num_global_key_value_heads", 1);
  set("vocab_size_per_layer_input", 520);
  set("hidden_size_per_layer_input", real.value("hidden_size_per_layer_input", 0) > 0 ? 8 : 0);
  set("linear_num_key_heads",
      real.value("linear_num_key_heads", 0) < real.value("linear_num_value_heads", 0) ? 1 : heads);
  set("linear_num_value_heads", heads);
  if (longest_window > 0) set("sliding_window", longest_window);
}

}  // namespace zt
