#pragma once

#include "graph/rules.hpp"

namespace zt {
namespace op {

/// y = x, in any dtypes.
struct Copy {
  static constexpr In x{0};
  static constexpr Out y{0};
  static constexpr Traits traits{"copy", Reach::token, Selective::recomputes, no_addend};

  static bool fits(const NodeView& node) { return node.all_have(node.columns(x), y); }
  static Aliases aliases(const NodeView& node) {
    const bool alike = node.values[node.node[x]].kind == node.values[node.node[y]].kind;
    return alike ? Aliases{{x, y, Alias::preferred}} : Aliases{};
  }
  static Cost cost(const SizedNode& node) { return node.pass_over(x); }
  static Saved saved(const SizedNode& /*node*/) { return {}; }
  static void spread(Spreading& node) { node.in_runs_of(1); }
  static void differentiate(const Backward& backward) { backward.emit(of(backward.gradient(y), backward[x])); }

  static Node of(ValueId from, ValueId into) { return {Copy{}, {{x, from}, {y, into}}}; }
};

}  // namespace op

/// An fp32 value in the model's dtype.
inline Value narrowed(Value x) { return x.builder->add(op::Copy::of(x.id, {}), x.columns); }

}  // namespace zt
