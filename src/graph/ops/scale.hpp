#pragma once

#include "graph/rules.hpp"

namespace zt {
namespace op {

/// y = factor * by * x + addend, where `by` is a buffer of one element, or left out.
struct Scale {
  static constexpr In x{0}, by{1}, addend{2};
  static constexpr Out y{0};
  static constexpr Traits traits{"scale", Reach::token, Selective::recomputes, addend};
  float factor = 1;

  static bool fits(const NodeView& node) { return node.all_have(node.columns(x), addend, y) && node.all_have(1, by); }
  static Aliases aliases(const NodeView& /*node*/) { return {{x, y, Alias::allowed}, {addend, y, Alias::allowed}}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(x); }
  static Saved saved(const SizedNode& /*node*/) { return {}; }
  static void spread(Spreading& node) { node.in_runs_of(1); }
  void differentiate(const Backward& backward) const {
    backward.emit({*this, {{x, backward.gradient(y)}, {by, backward[by]}, {y, backward[x]}}});
  }
};

}  // namespace op

inline Value operator*(Value x, float factor) {
  return factor == 1 ? x : x.builder->add({op::Scale{factor}, {{op::Scale::x, x.id}}}, x.columns);
}

/// Multiplies by the number that the model's files hold under this name.
inline Value scale_by(const Scope& buffer, Value x) {
  const ValueId by = x.builder->buffer(buffer.path, {1}, {.value = 1});
  return x.builder->add({op::Scale{}, {{op::Scale::x, x.id}, {op::Scale::by, by}}}, x.columns);
}

}  // namespace zt
