#pragma once

#include "kernels/operands.hpp"

namespace zt {

/// Rotates each head's pairs (i, i + head_dim / 2). With `inverse` it is its own backward.
struct RotaryArgs {
  static constexpr const char* name = "rotary";
  Matrix out, in;
  const std::int32_t* positions = nullptr;
  Matrix table;  ///< f32 [positions, head_dim]: the cosines, then the sines.
  bool inverse = false;

  [[nodiscard]] auto addresses() const { return addresses_of(out, in, positions, table); }
  void check(auto require) const {
    require(shaped_like(in, {out}) && is_multiple(in.columns, table.columns) && is_multiple(table.columns, 2),
            "rotated rows are whole heads of whole pairs");
    require(within(positions, in.rows, {0, table.rows}), "every position is in the rotary table");
  }
};

}  // namespace zt
