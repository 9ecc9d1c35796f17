#pragma once

#include "graph/rules.hpp"

namespace zt {
namespace op {

/// Adds the labelled tokens' losses to the batch's sum. As its own backward, it also yields the scaled gradient.
struct CrossEntropy {
  static constexpr In logits{0};
  static constexpr Out gradient{0};
  static constexpr Traits traits{"cross-entropy", Reach::token, Selective::recomputes, no_addend};
  float cap = 0;  ///< Unless it is 0, a logit x counts as cap * tanh(x / cap).

  static bool fits(const NodeView& node) { return node.all_have(node.columns(logits), gradient); }
  static Aliases aliases(const NodeView& /*node*/) { return {{logits, gradient, Alias::required}}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(logits); }
  [[nodiscard]] Saved saved(const SizedNode& node) const {
    return {.other_bytes = (cap > 0 ? 2 : 1) * node.elements(logits) * size_of(DType::f32)};
  }
  void differentiate(const Backward& backward) const {
    backward.drop_forward();
    backward.emit({*this, {{logits, backward[logits]}, {gradient, backward[logits]}}});
  }
};

}  // namespace op

/// Ends the head, and so the model.
inline void cross_entropy(Value logits, float cap = 0) {
  logits.builder->add({op::CrossEntropy{cap}, {{op::CrossEntropy::logits, logits.id}}});
}

}  // namespace zt
