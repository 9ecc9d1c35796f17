#pragma once

#include "graph/rules.hpp"

namespace zt {
namespace op {

/// Turns each head of x by one of the model's rotations.
struct Rotary {
  static constexpr In x{0};
  static constexpr Out y{0};
  static constexpr Traits traits{"rotary", Reach::sequence, Selective::follows_input, no_addend};
  RotationId rotation;
  std::int64_t head_dim = 0;
  bool inverse = false;

  [[nodiscard]] bool fits(const NodeView& node) const {
    return node.all_have(node.columns(x), y) && node.columns(x) % head_dim == 0;
  }
  static Aliases aliases(const NodeView& /*node*/) { return {{x, y, Alias::allowed}}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(x); }
  static Saved saved(const SizedNode& /*node*/) { return {}; }
  void spread(Spreading& node) const {
    const Spread by_head{.kind = Spread::heads, .head = head_dim};
    node.take(x, by_head);
    node.give(y, by_head);
  }
  void differentiate(const Backward& backward) const {
    backward.emit({Rotary{rotation, head_dim, !inverse}, {{x, backward.gradient(y)}, {y, backward[x]}}});
  }
};

}  // namespace op

inline Value rotary(Value x, RotationId rotation, std::int64_t head_dim) {
  return x.builder->add({op::Rotary{rotation, head_dim}, {{op::Rotary::x, x.id}}}, x.columns);
}

}  // namespace zt
