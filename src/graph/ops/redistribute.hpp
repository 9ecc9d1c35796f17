#pragma once

// The transfers within a unit. Each one's gradient is its adjoint.

#include "graph/rules.hpp"

namespace zt::op {

/// The larger operand is one equal part for each rank, one after another.
struct Redistributing {
  static constexpr In x{0};
  static constexpr Out y{0};
  Axes axes;
  int ranks = 1;

  static std::int64_t size(const NodeView& node, auto name) { return node.columns(name) * node.shares(name); }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& /*node*/) { return {}; }

 protected:
  static void apply_to_gradient(const Op& adjoint, const Backward& backward) {
    if (backward.gradient_if_any(y)) backward.emit({adjoint, {{x, backward.gradient(y)}, {y, backward[x]}}});
  }
};

struct ReduceScatter : Redistributing {
  static constexpr Traits traits{"reduce-scatter", Reach::ranks, Selective::follows_input, no_addend};
  static constexpr auto kind = Redistribution::Kind::reduce_scatter;

  [[nodiscard]] bool fits(const NodeView& node) const { return size(node, x) == ranks * size(node, y); }
  void differentiate(const Backward& backward) const;
};

struct AllGather : Redistributing {
  static constexpr Traits traits{"all-gather", Reach::ranks, Selective::never_kept, no_addend};
  static constexpr auto kind = Redistribution::Kind::all_gather;

  [[nodiscard]] bool fits(const NodeView& node) const { return size(node, y) == ranks * size(node, x); }
  void differentiate(const Backward& backward) const { apply_to_gradient(ReduceScatter{*this}, backward); }
};

inline void ReduceScatter::differentiate(const Backward& backward) const {
  apply_to_gradient(AllGather{*this}, backward);
}

struct AllToAll : Redistributing {
  static constexpr Traits traits{"all-to-all", Reach::ranks, Selective::follows_input, no_addend};
  static constexpr auto kind = Redistribution::Kind::all_to_all;

  [[nodiscard]] bool fits(const NodeView& node) const {
    return size(node, x) == size(node, y) && node.shares(x) % ranks == 0;
  }
  void differentiate(const Backward& backward) const { apply_to_gradient(*this, backward); }
};

}  // namespace zt::op
