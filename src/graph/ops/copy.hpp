#pragma once

#include "graph/rules.hpp"

namespace zt {
namespace op {

/// y = x, in any dtypes. Only the compiler emits it.
struct Copy {
  static constexpr In x{0};
  static constexpr Out y{0};
  static constexpr Traits traits{"copy", Reach::token, Selective::recomputes, no_addend};

  static bool fits(const NodeView& node) { return node.all_have(node.columns(x), y); }
  static Aliases aliases(const NodeView& /*node*/) { return {{x, y, Alias::preferred}}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(x); }

  static Node of(ValueId from, ValueId into) { return {Copy{}, {{x, from}, {y, into}}}; }
};

}  // namespace op

}  // namespace zt
