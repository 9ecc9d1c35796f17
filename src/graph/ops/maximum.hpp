#pragma once

#include "graph/rules.hpp"

namespace zt::op {

/// The largest magnitude in a matrix.
///
/// An op can spare this pass by an optional output `maximum`, which then covers all of its `measured` outputs.
struct Maximum {
  static constexpr In x{0};
  static constexpr Out maximum{0};
  static constexpr Traits traits{"maximum", Reach::place, Selective::recomputes, no_addend};

  static bool fits(const NodeView& node) { return node.all_have(1, maximum); }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(x); }
};

}  // namespace zt::op
