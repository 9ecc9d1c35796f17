// A model as narrow as it can be while it takes the same kernels. It keeps its layers, since a job's partition and its
// frozen and adapted weights are given by layer, and the size of its heads, which decides attention's route.

#include <nlohmann/json.hpp>
#include <numeric>

#include "models/models.hpp"
#include "support/json.hpp"

namespace zt {

void shrink_model(const Model& model, std::int64_t longest_window, RowRanks ranks, ModelConfig& config) {
  const std::int64_t least = ranks.size();
  std::int64_t heads = std::max<std::int64_t>(least, 2);
  const std::int64_t width = round_up(176, ranks.tensor);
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
  // Its embedding would start at zero, from which Gemma's norms make gradients that overflow.
  set("pad_token_id", nullptr);
  set("vocab_size", 512 + (model.vocab_size % 8));
  // Large enough for attention to matter, so that every tensor gets a gradient well above the rounding.
  set("initializer_range", 0.05);
  if (real.contains("n_embd")) {
    set("n_embd", size("n_embd") / size("n_head") * heads);
    set("n_head", heads);
    set("n_inner", width);
    return;
  }
  // From a random start, Gemma 4's unscaled attention and DeltaNet's norm would magnify rounding errors without bound.
  if (real.contains("global_head_dim")) set("rms_norm_eps", 1);
  if (real.contains("linear_num_key_heads")) set("rms_norm_eps", 0.01);
  set("hidden_size", 64);
  set("intermediate_size", width);
  set("head_dim", size("head_dim"));
  std::int64_t kv_heads = heads;
  if (size("num_key_value_heads") < size("num_attention_heads")) {
    kv_heads = std::gcd(size("num_key_value_heads"), least);
    heads = std::max(least, 2 * kv_heads);
  }
  set("num_attention_heads", heads);
  set("num_key_value_heads", kv_heads);
  set("num_global_key_value_heads", 1);
  set("vocab_size_per_layer_input", 520);
  set("hidden_size_per_layer_input", real.value("hidden_size_per_layer_input", 0) > 0 ? 8 : 0);
  set("linear_num_key_heads",
      real.value("linear_num_key_heads", 0) < real.value("linear_num_value_heads", 0) ? least : 2 * least);
  set("linear_num_value_heads", 2 * least);
  // Every token takes every expert, since rounding could otherwise change a choice. With fewer, the gradient of a
  // router's bias can happen to cancel.
  const std::int64_t experts = round_up(8, ranks.expert);
  const auto resize = [&](std::initializer_list<const char*> keys, std::int64_t value) {
    for (const char* key : keys) {
      if (real.contains(key) && !real[key].is_null()) set(key, value);
    }
  };
  if (model.routed_layers > 0) {
    resize({"num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok", "top_k_experts"}, experts);
    resize({"moe_intermediate_size", "shared_expert_intermediate_size", "q_lora_rank", "kv_lora_rank"},
           round_up(24, ranks.tensor));
    resize({"n_group", "topk_group"}, 1);
  }
  if (longest_window > 0) set("sliding_window", longest_window);
}

}  // namespace zt
