#pragma once

#include "graph/rules.hpp"

namespace zt {
namespace op {

/// Element by element.
struct Multiply {
  static constexpr In a{0}, b{1};
  static constexpr Out product{0};
  static constexpr Traits traits{"multiply", Reach::token, Selective::recomputes, no_addend};

  static bool fits(const NodeView& node) { return node.all_have(node.columns(b), a, product); }
  static Aliases aliases(const NodeView& /*node*/) {
    return {{a, product, Alias::allowed}, {b, product, Alias::allowed}};
  }
  static Cost cost(const SizedNode& node) { return node.pass_over(a); }
  static Saved saved(const SizedNode& /*node*/) { return {{a, b}}; }
  static void spread(Spreading& node) { node.in_runs_of(1); }
  static void differentiate(const Backward& backward) {
    for (const auto& [own, other] : {std::pair(a, b), std::pair(b, a)}) {
      if (!backward.if_needed(own)) continue;
      backward.emit({Multiply{}, {{a, backward.gradient(product)}, {b, backward[other]}, {product, backward[own]}}});
    }
  }
};

}  // namespace op

inline Value operator*(Value a, Value b) {
  return a.builder->add({op::Multiply{}, {{op::Multiply::a, a.id}, {op::Multiply::b, b.id}}}, a.columns);
}

}  // namespace zt
