#pragma once

#include <cstdint>

#include "support/numbers.hpp"

namespace zt {

/// The sizes of one call of the gated delta rule, and of the fp32 memory that its chunked form works in.
struct DeltaSizes {
  static constexpr std::int64_t chunk = 64;  ///< Tokens.
  static constexpr std::int64_t slice = 64;  ///< The columns of a state that one block of a GPU carries along a row.

  std::int64_t rows = 0;
  std::int64_t length = 0;
  std::int64_t key_heads = 0;
  std::int64_t value_heads = 0;
  std::int64_t key_dim = 0;
  std::int64_t value_dim = 0;

  /// For how many chunks a head has room at once; later ones take the places of earlier ones.
  struct Room {
    std::int64_t mixes = 0;
    std::int64_t states = 0;
    std::int64_t gradients = 0;
  };

  [[nodiscard]] constexpr std::int64_t chunks() const { return ceil_div(length, chunk); }
  [[nodiscard]] constexpr std::int64_t slices() const { return ceil_div(value_dim, slice); }
  [[nodiscard]] constexpr std::int64_t group() const { return value_heads / key_heads; }
  [[nodiscard]] constexpr std::int64_t widest() const { return key_dim > value_dim ? key_dim : value_dim; }

  static constexpr std::int64_t mix_floats = ((2 * chunk) + 4) * chunk;
  [[nodiscard]] constexpr std::int64_t state_floats() const { return (key_dim + chunk) * value_dim; }
  [[nodiscard]] constexpr std::int64_t head_floats(Room room) const {
    return (room.mixes * mix_floats) + ((room.states + room.gradients) * state_floats());
  }
  /// What one thread of a CPU, or one block of a GPU, needs beside that.
  [[nodiscard]] constexpr std::int64_t scratch_floats() const {
    return (((4 * chunk) + (3 * widest()) + 4) * chunk) + round_up(key_dim, 4);
  }

  /// A GPU works on all chunks of all heads at once.
  [[nodiscard]] constexpr Room gpu_room(bool backward) const {
    return {chunks(), backward ? chunks() : 1, backward ? chunks() : 0};
  }
  [[nodiscard]] constexpr std::int64_t gpu_blocks() const {
    const std::int64_t items = rows * value_heads * (chunks() > slices() ? chunks() : slices());
    return items < 264 ? items : 264;
  }
  [[nodiscard]] constexpr std::int64_t gpu_floats(bool backward) const {
    return (gpu_blocks() * scratch_floats()) + (rows * value_heads * head_floats(gpu_room(backward)));
  }
};

}  // namespace zt
