#pragma once

#include "kernels/operands.hpp"

namespace zt {

/// out[0, c] = the sum of column c of `in`: a bias's gradient.
struct ColumnSumArgs {
  static constexpr const char* name = "column_sum";
  Matrix out, in;
  bool accumulate = false;

  [[nodiscard]] auto addresses() const { return addresses_of(out, in); }
  void check(auto require) const { require(shaped(1, in.columns, {out}), "there is a sum for each column"); }
};

}  // namespace zt
