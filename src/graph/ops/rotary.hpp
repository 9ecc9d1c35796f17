#pragma once

#include "graph/rules.hpp"

namespace zt {
namespace op {

/// Turns each head of x by the model's Rotation.
struct Rotary {
  static constexpr In x{0};
  static constexpr Out y{0};
  static constexpr Traits traits{"rotary", Reach::sequence, Selective::follows_input, no_addend};
  bool inverse = false;

  static bool fits(const NodeView& node) { return node.all_have(node.columns(x), y); }
  static Aliases aliases(const NodeView& /*node*/) { return {{x, y, Alias::allowed}}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(x); }
  static Saved saved(const SizedNode& /*node*/) { return {}; }
  void differentiate(const Backward& backward) const {
    backward.emit({Rotary{!inverse}, {{x, backward.gradient(y)}, {y, backward[x]}}});
  }
};

}  // namespace op

inline Value rotary(Value x) { return x.builder->add({op::Rotary{}, {{op::Rotary::x, x.id}}}, x.columns); }

}  // namespace zt
