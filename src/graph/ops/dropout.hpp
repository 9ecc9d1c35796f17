#pragma once

#include "graph/rules.hpp"

namespace zt {
namespace op {

/// y = dropout(x) + addend
struct Dropout {
  static constexpr In x{0}, addend{1};
  static constexpr Out y{0};
  static constexpr Traits traits{"dropout", Reach::token, Selective::recomputes, addend};
  Mask mask;

  static bool fits(const NodeView& node) { return node.all_have(node.columns(x), addend, y); }
  static Aliases aliases(const NodeView& /*node*/) { return {{x, y, Alias::allowed}, {addend, y, Alias::allowed}}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(x); }
  static Saved saved(const SizedNode& node) { return {.other_bytes = node.elements(x)}; }
  static void spread(Spreading& node) { node.by_token(); }
  void differentiate(const Backward& backward) const {
    backward.emit({*this, {{x, backward.gradient(y)}, {y, backward[x]}}});
  }
};

}  // namespace op

inline Value dropout(Value x, float probability) {
  const Mask mask = x.builder->new_mask(probability);
  return probability > 0 ? x.builder->add({op::Dropout{mask}, {{op::Dropout::x, x.id}}}, x.columns) : x;
}

}  // namespace zt
