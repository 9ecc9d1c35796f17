#pragma once

#include "graph/ops/redistribute.hpp"
#include "graph/rules.hpp"

namespace zt {
namespace op {

struct Logits {
  static constexpr In logits{0};
  float cap = 0;                ///< Unless it is 0, a logit x counts as cap * tanh(x / cap).
  std::int64_t vocabulary = 0;  ///< If the tensor ranks share it out. Beyond it, logits are zeros that do not count.
};

/// For each token, the largest of this rank's logits, and the sum of exp(logit - that).
struct PartialSoftmax : Logits {
  static constexpr Out part{0};
  static constexpr Traits traits{"partial softmax", Reach::token, Selective::recomputes, no_addend};

  static bool fits(const NodeView& node) { return node.all_have(2, part); }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(logits); }
};

/// Adds the labelled tokens' losses to the batch's sum. As its own backward, it also yields the scaled gradient.
struct CrossEntropy : Logits {
  static constexpr In parts{1};  ///< Each rank's PartialSoftmax, if they share out the vocabulary.
  static constexpr Out gradient{0};
  static constexpr Traits traits{"cross-entropy", Reach::token, Selective::recomputes, no_addend};

  static bool fits(const NodeView& node) { return node.all_have(node.columns(logits), gradient); }
  static Aliases aliases(const NodeView& /*node*/) { return {{logits, gradient, Alias::required}}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(logits); }
  [[nodiscard]] Saved saved(const SizedNode& node) const {
    return {.other_bytes = (cap > 0 ? 2 : 1) * node.elements(logits) * size_of(DType::f32)};
  }
  void spread(Spreading& node) const {
    if (node.of(logits).kind != Spread::columns) return node.by_token();
    const Logits cut{cap, node.columns(logits)};
    const ValueId x = node.node[logits];
    const int ranks = node.ranks().tensor;
    const ValueId own = node.temporary(ValueInfo::Kind::statistic, 2, ranks);
    const ValueId all = node.temporary(ValueInfo::Kind::statistic, std::int64_t{2} * ranks, ranks);
    node.node = {PartialSoftmax{cut}, {{logits, x}, {PartialSoftmax::part, own}}};
    node.then({AllGather{{{Axis::tensor}, ranks}}, {{AllGather::x, own}, {AllGather::y, all}}});
    node.then({CrossEntropy{cut}, {{logits, x}, {parts, all}}});
  }
  void differentiate(const Backward& backward) const {
    backward.drop_forward();
    backward.emit({*this, {{logits, backward[logits]}, {parts, backward[parts]}, {gradient, backward[logits]}}});
  }
};

}  // namespace op

/// Ends the head, and so the model.
inline void cross_entropy(Value logits, float cap = 0) {
  logits.builder->add({op::CrossEntropy{{cap}}, {{op::CrossEntropy::logits, logits.id}}});
}

}  // namespace zt
