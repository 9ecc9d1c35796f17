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

/// What the ops that find the labelled tokens' losses have in common.
struct Loss : Logits {
  static constexpr In parts{1};  ///< Each rank's PartialSoftmax, if they share out the vocabulary.

  static Cost cost(const SizedNode& node) { return node.pass_over(logits); }
  [[nodiscard]] Saved saved(const SizedNode& node) const {
    return {.other_bytes = (cap > 0 ? 2 : 1) * node.elements(logits) * size_of(DType::f32)};
  }

 protected:
  /// For logits that are cut by vocabulary: has the ranks exchange their parts, and goes on with a Kind that reads
  /// them.
  template <class Kind>
  void spread_in_parts(Spreading& node) const {
    const Logits cut{cap, node.columns(logits)};
    const ValueId x = node.node[logits];
    const int ranks = node.ranks().tensor;
    const ValueId own = node.temporary(ValueInfo::Kind::statistic, 2, ranks);
    const ValueId all = node.temporary(ValueInfo::Kind::statistic, std::int64_t{2} * ranks, ranks);
    Node last(Kind{{cut}}, {{logits, x}, {parts, all}});
    last.outputs = node.node.outputs;
    node.node = {PartialSoftmax{cut}, {{logits, x}, {PartialSoftmax::part, own}}};
    node.then({AllGather{{{Axis::tensor}, ranks}}, {{AllGather::x, own}, {AllGather::y, all}}});
    node.then(std::move(last));
  }
};

/// Adds the labelled tokens' losses to the batch's sum. As its own backward, it also yields the scaled gradient.
struct CrossEntropy : Loss {
  static constexpr Out gradient{0};
  static constexpr Traits traits{"cross-entropy", Reach::token, Selective::recomputes, no_addend};
  bool weighted = false;  ///< It only yields the gradient, with the weight that Preference has given each token.

  static bool fits(const NodeView& node) { return node.all_have(node.columns(logits), gradient); }
  static Aliases aliases(const NodeView& /*node*/) { return {{logits, gradient, Alias::required}}; }
  void spread(Spreading& node) const {
    node.of(logits).kind == Spread::columns ? spread_in_parts<CrossEntropy>(node) : node.by_token();
  }
  void differentiate(const Backward& backward) const {
    backward.drop_forward();
    backward.emit({*this, {{logits, backward[logits]}, {parts, backward[parts]}, {gradient, backward[logits]}}});
  }
};

}  // namespace op

/// Ends the head, and so the model.
inline void cross_entropy(Value logits, float cap = 0) {
  logits.builder->add({op::CrossEntropy{{{cap}}}, {{op::CrossEntropy::logits, logits.id}}});
}

}  // namespace zt
