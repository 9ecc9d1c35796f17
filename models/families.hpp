#pragma once

// Each architecture is one file, which defines a Family.

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "graph/model.hpp"
#include "graph/ops/all.hpp"
#include "models/settings.hpp"

namespace zt {

/// A model of which the language model is one part, described by its text_config.
struct Whole {
  std::string_view type;
  std::string_view architecture;
  bool tied_by_default = true;
};

struct Family {
  std::string_view type;
  std::string_view architecture;  ///< Transformers' class.
  /// Reads its keys, and returns nothing if they are not sound.
  std::optional<Model> (*build)(Settings&);
  Whole whole;
  bool stores_transposed = false;  ///< The blocks' linear layers have weights of [in, out].
  std::string_view lora_target;    ///< The default, where there is no q_proj or v_proj.
  bool stores_experts_transposed = false;
};

extern const Family llama, mistral, ministral3, qwen2, qwen3, qwen3_5, gemma3, gemma4, phi3, smollm3, granite, olmo3,
    gpt2, qwen3_moe, qwen3_5_moe, mixtral, gpt_oss, deepseek_v3;
inline constexpr std::array families{&llama,  &mistral,   &ministral3,  &qwen2,   &qwen3,   &qwen3_5,
                                     &gemma3, &gemma4,    &phi3,        &smollm3, &granite, &olmo3,
                                     &gpt2,   &qwen3_moe, &qwen3_5_moe, &mixtral, &gpt_oss, &deepseek_v3};

// What they share.

inline constexpr std::int64_t most_layers = 4096;

/// Reads an activation function by its name in Transformers.
Activation read_activation(Settings& settings, const std::string& key, const std::string& fallback);

struct SpecialIds {
  std::vector<std::int32_t> eos;
  std::optional<std::int32_t> padding;
};

SpecialIds read_special_tokens(Settings& settings, std::int64_t vocab_size, std::optional<std::int64_t> bos,
                               std::optional<std::int64_t> eos, std::optional<std::int64_t> padding = {});

/// Reports it unless the value of `key` is a multiple of that of `divisor_key`.
void require_multiple(Settings& settings, const std::string& key, std::int64_t value, const std::string& divisor_key,
                      std::int64_t divisor);

}  // namespace zt
