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

struct Family {
  std::string_view type;
  std::string_view architecture;  ///< Transformers' class.
  /// Reads its keys, and returns nothing if they are not sound.
  std::optional<Model> (*build)(Settings&);
  bool stores_transposed = false;  ///< The blocks' linear layers have weights of [in, out].
  std::string_view lora_target;    ///< The default, where there is no q_proj or v_proj.
};

extern const Family llama, mistral, qwen2, qwen3, gpt2;
inline constexpr std::array families{&llama, &mistral, &qwen2, &qwen3, &gpt2};

// What they share.

inline constexpr std::int64_t most_layers = 4096;

/// Reads an activation function by its name in Transformers.
Activation read_activation(Settings& settings, const std::string& key, const std::string& fallback);

struct SpecialIds {
  std::vector<std::int32_t> eos;
  std::optional<std::int32_t> padding;
};

SpecialIds read_special_tokens(Settings& settings, std::int64_t vocab_size, std::optional<std::int64_t> bos,
                               std::optional<std::int64_t> eos);

/// Reports it unless the value of `key` is a multiple of that of `divisor_key`.
void require_multiple(Settings& settings, const std::string& key, std::int64_t value, const std::string& divisor_key,
                      std::int64_t divisor);

struct RotarySettings {
  Rotation rotation;
  std::int64_t longest_sequence = 0;  ///< 0 if there is no limit.
};

/// Reads rotary's base and scaling as either Transformers 4 or 5 writes them, and records them for both.
RotarySettings read_rotary(Settings& settings, std::int64_t head_dim, std::int64_t max_positions);

}  // namespace zt
