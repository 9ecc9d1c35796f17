#pragma once

#include "kernels/operands.hpp"

namespace zt {

/// out = alpha * op(a) x op(b) + bias, added to what `out` holds if `accumulate`. `out` may be f32 beside 16-bit
/// operands.
struct MatmulArgs {
  static constexpr const char* name = "matmul";
  Matrix out, a, b;
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;
  float alpha = 1;
  Matrix bias;  ///< Optional, [1, out.columns].

  [[nodiscard]] auto addresses() const { return addresses_of(out, a, b, bias); }
  void check(auto require) const {
    const std::int64_t depth = transpose_a ? a.rows : a.columns;
    require((transpose_a ? shaped(depth, out.rows, {a}) : shaped(out.rows, depth, {a})) &&
                (transpose_b ? shaped(out.columns, depth, {b}) : shaped(depth, out.columns, {b})) &&
                shaped(1, out.columns, {bias}),
            "a product's shapes agree");
  }
};

}  // namespace zt
