#pragma once

// The pre-norm decoder with RMS norm, rotary attention and a gated MLP that Llama, Mistral and Qwen share.

#include <cstdint>
#include <optional>
#include <vector>

#include "models/families.hpp"

namespace zt {

/// Transformers' defaults, where they differ between the families.
struct DecoderDefaults {
  std::int64_t vocab_size = 0;
  std::int64_t intermediate_size = 0;
  std::int64_t max_positions = 0;
  std::optional<std::int64_t> kv_heads;  ///< Otherwise as many as there are query heads.
  std::optional<std::int64_t> head_dim;  ///< Otherwise the hidden size over the heads.
  std::optional<std::int64_t> bos_id;
  std::optional<std::int64_t> eos_id;
};

struct Decoder {
  std::int64_t vocab_size = 0;
  std::int64_t hidden_size = 0;
  std::int64_t intermediate_size = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;
  std::vector<std::int64_t> windows;  ///< One for each layer; 0 is full attention.
  Activation activation = Activation::silu;
  float eps = 0;
  float deviation = 0;
  float attention_dropout = 0;
  bool tied = false;
  RotarySettings rotary;
  SpecialIds tokens;

  // A family's own choices.
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
};

/// Reads the keys that all of the families have.
Decoder read_decoder(Settings& settings, const DecoderDefaults& defaults);

/// Reads which layers have a sliding window, as Qwen's configs say it.
void read_layer_windows(Settings& settings, Decoder& decoder);

std::optional<Model> build_decoder(const Settings& settings, const Decoder& decoder);

}  // namespace zt
