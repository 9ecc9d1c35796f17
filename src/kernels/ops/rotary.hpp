#pragma once

#include "kernels/operands.hpp"

namespace zt {

/// Rotates the pairs (i, i + width / 2) of each head's first `width` features, and copies the rest. With `inverse` it
/// is its own backward.
struct RotaryArgs {
  static constexpr const char* name = "rotary";
  Matrix out, in;
  const std::int32_t* positions = nullptr;
  Matrix table;  ///< f32 [positions, width]: the cosines, then the sines.
  std::int64_t head_dim = 0;
  bool inverse = false;
  std::int64_t short_rows = 0;  ///< An example of at most so many tokens takes the table's last rows.

  [[nodiscard]] ZT_PORTABLE std::int64_t table_row(std::int64_t token) const {
    const std::int64_t position = positions[token];
    if (position >= short_rows) return position;
    const std::int64_t beyond = token - position + short_rows;
    return beyond < in.rows && positions[beyond] == short_rows ? position : table.rows - short_rows + position;
  }

  [[nodiscard]] auto addresses() const { return addresses_of(out, in, positions, table); }
  void check(auto require) const {
    require(shaped_like(in, {out}) && is_multiple(in.columns, head_dim) && table.columns <= head_dim &&
                is_multiple(table.columns, 2),
            "rotated rows are whole heads of whole pairs");
    require(within(positions, in.rows, {0, table.rows - short_rows}), "every position is in the rotary table");
  }
};

}  // namespace zt
