#pragma once

#include "kernels/ops/experts.hpp"
#include "kernels/ops/product.hpp"

namespace zt {

/// One product for each expert, on its rows of a pass. The experts' matrices lie one below the other: in `b`, or with
/// `transpose_a` in `out`, which is then their gradient. At most one operand is transposed.
struct GroupedProductArgs {
  static constexpr const char* name = "grouped_product";
  Assignments assignments;
  Matrix out, a, b;
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;
  float alpha = 1;

  [[nodiscard]] ZT_PORTABLE MatmulArgs of(int expert, Range rows) const {
    const Matrix& stack = transpose_a ? out : b;
    const std::int64_t height = stack.rows / assignments.experts;
    const Range own{expert * height, (expert + 1) * height};
    return {out.block(transpose_a ? own : rows, {0, out.columns}),
            a.block(rows, {0, a.columns}),
            b.block(transpose_a ? rows : own, {0, b.columns}),
            transpose_a,
            transpose_b,
            accumulate,
            alpha};
  }

  [[nodiscard]] auto addresses() const { return addresses_of(out, a, b, assignments.bounds); }
  void check(auto require) const {
    require(a.rows == assignments.capacity && (transpose_a ? b : out).rows == a.rows && !(transpose_a && transpose_b) &&
                is_multiple((transpose_a ? out : b).rows, assignments.experts),
            "each expert has a matrix");
    of(0, {0, a.rows}).check(require);
  }
};

}  // namespace zt
