#pragma once

#include <cstdint>
#include <string>

#include "graph/rotation.hpp"
#include "models/settings.hpp"

namespace zt {

struct RotaryDefaults {
  double base = 10000;
  double share = 0;    ///< Of a head that is turned; 0 for a family that always turns all of it.
  bool grows = false;  ///< Queries grow with their position, as Llama 4's do.
};

struct RotarySettings {
  Rotation rotation;
  Rotation unscaled;
  std::int64_t longest_sequence = 0;  ///< 0 if there is no limit.
};

/// Reads rotary's base and scaling as either Transformers 4 or 5 writes them, and records them for both.
RotarySettings read_rotary(Settings& settings, std::int64_t head_dim, std::int64_t max_positions,
                           const RotaryDefaults& defaults);

/// Reads one of Transformers 5's tables, such as "rope_parameters.full_attention".
RotarySettings read_rotary_table(Settings& settings, const std::string& table, std::int64_t head_dim,
                                 std::int64_t max_positions, const RotaryDefaults& defaults);

}  // namespace zt
