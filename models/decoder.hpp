#pragma once

// The decoder with RMS norms, rotary attention and gated MLPs that most families share, and its parts for those that
// arrange a block otherwise.

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "models/families.hpp"
#include "models/rotary.hpp"

namespace zt {

/// Transformers' defaults, where they differ between the families.
struct DecoderDefaults {
  std::int64_t vocab_size = 0;
  std::int64_t hidden_size = 4096;
  std::int64_t intermediate_size = 0;
  std::int64_t layers = 32;
  std::int64_t max_positions = 0;
  std::int64_t heads = 32;
  std::optional<std::int64_t> kv_heads;  ///< Otherwise as many as there are query heads.
  std::optional<std::int64_t> head_dim;  ///< Otherwise the hidden size over the heads.
  double eps = 1e-6;
  bool tied = false;
  std::optional<std::int64_t> bos_id;
  std::optional<std::int64_t> eos_id;
  std::optional<std::int64_t> pad_id;
  const char* activation_key = "hidden_act";
  const char* activation = "silu";
  std::optional<RotaryDefaults> rotary = RotaryDefaults{};  ///< Nothing for a family that reads its own.
};

/// What may differ from layer to layer.
struct Layer {
  std::int64_t index = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;
  std::int64_t intermediate_size = 0;
  std::int64_t window = 0;    ///< 0 is full attention.
  RotationId query_rotation;  ///< None in a layer without positions.
  RotationId key_rotation;
};

struct Decoder {
  std::int64_t vocab_size = 0;
  std::int64_t hidden_size = 0;
  std::int64_t heads = 0;
  std::int64_t max_positions = 0;
  std::vector<Layer> layers;
  Activation activation = Activation::silu;
  float eps = 0;
  float deviation = 0;
  float attention_dropout = 0;
  bool tied = false;
  Table<RotationId, Rotation> rotations;
  Rotation unscaled;                  ///< The first of them, without its scaling.
  std::int64_t longest_sequence = 0;  ///< 0 if there is no limit.
  SpecialIds tokens;

  // A family's own choices.
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  bool sinks = false;
  float norm_offset = 0;                 ///< 1 where a norm multiplies by 1 + its weight.
  std::optional<float> attention_scale;  ///< Otherwise 1 / sqrt(head_dim).
  float embedding_scale = 1;
  float branch_scale = 1;  ///< Of what a block adds to the hidden state.
  float logit_scale = 1;
  float logit_cap = 0;
  std::function<Value(const Scope& module, Value x, const Layer& layer)> mlp;  ///< Otherwise gated_mlp.

  /// Over runs of `width` columns; 0 is the whole row.
  [[nodiscard]] Value norm(const Scope& module, Value x, std::int64_t width = 0) const;
  [[nodiscard]] Value into_heads(const Scope& module, Value x, std::int64_t count, const Layer& layer) const;
  [[nodiscard]] Value out_of_heads(const Scope& module, Value attended) const;
  /// Rotary and attention.
  [[nodiscard]] Value attend(Value query, Value key, Value value, const Layer& layer, ValueId sink_scores = {}) const;
  [[nodiscard]] Value self_attention(const Scope& module, Value x, const Layer& layer) const;
  [[nodiscard]] Value gated_mlp(const Scope& module, Value x, const Layer& layer) const {
    return gated_mlp(module, x, layer.intermediate_size);
  }
  /// With a `share`, of one column, each token's result is multiplied by it.
  [[nodiscard]] Value gated_mlp(const Scope& module, Value x, std::int64_t width,
                                std::optional<Value> share = {}) const;
  /// The second half of Llama's block.
  [[nodiscard]] Value add_mlp(const Scope& block, Value x, const Layer& layer) const;
};

/// Reads the keys that all of the families have.
Decoder read_decoder(Settings& settings, const DecoderDefaults& defaults);

/// Adds a rotation to the decoder's, and holds the job's rows to its limit.
RotationId add_rotation(Settings& settings, Decoder& decoder, const RotarySettings& rotary);

/// Reads layer_types, and says for each layer whether it is of the type `other` and not "full_attention". Without that
/// key, or if one of `derived_from` is inline, `usual` says so.
std::vector<bool> read_layer_types(Settings& settings, const Decoder& decoder, const std::string& other,
                                   const std::vector<std::string>& derived_from,
                                   const std::function<bool(std::int64_t)>& usual);

/// Reads which layers have a sliding window, as Qwen's configs say it.
void read_layer_windows(Settings& settings, Decoder& decoder);

struct DecoderParts {
  std::function<Value(const Scope& block, Value x, const Layer& layer)> block;  ///< Otherwise Llama's.
  std::function<void(const Scope& root, Value embedded)> beside_embedding;
};

std::optional<Model> build_decoder(const Settings& settings, const Decoder& decoder, const DecoderParts& parts = {});

}  // namespace zt
