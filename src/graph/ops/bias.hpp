#pragma once

#include "graph/ops/column_sum.hpp"
#include "graph/rules.hpp"

namespace zt::op {

/// y = x + bias, for a product whose result is first summed over ranks.
struct Bias {
  static constexpr In x{0}, bias{1};
  static constexpr Out y{0};
  static constexpr Traits traits{"bias", Reach::token, Selective::recomputes, no_addend};

  static bool fits(const NodeView& node) { return node.all_have(node.columns(x), bias, y); }
  static Aliases aliases(const NodeView& /*node*/) { return {{x, y, Alias::allowed}}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(x); }
  static void differentiate(const Backward& backward) {
    if (backward.if_needed(bias))
      backward.emit({ColumnSum{}, {{ColumnSum::x, backward.gradient(y)}, {ColumnSum::sum, backward[bias]}}});
    backward.pass_on(backward.gradient(y), x);
  }
};

}  // namespace zt::op
