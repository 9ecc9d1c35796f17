#pragma once

#include "graph/rules.hpp"

namespace zt::op {

/// The values of a weight that is kept in NF4.
struct Decode {
  static constexpr In weight{0};
  static constexpr Out matrix{0};
  static constexpr Traits traits{"decode", Reach::token, Selective::never_kept, no_addend};
  int block = 0;

  static bool fits(const NodeView& node) {
    return node.all_have(node.columns(weight), matrix) && node.rows(weight) == node.rows(matrix);
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(matrix); }
};

}  // namespace zt::op
