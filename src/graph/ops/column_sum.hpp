#pragma once

#include "graph/rules.hpp"

namespace zt {
namespace op {

/// Sums x over the tokens: a bias's gradient.
struct ColumnSum {
  static constexpr In x{0};
  static constexpr Out sum{0};
  static constexpr Traits traits{"column sum", Reach::token, Selective::recomputes, no_addend};

  static bool fits(const NodeView& node) { return node.all_have(node.columns(x), sum); }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(x); }
};

}  // namespace op

}  // namespace zt
