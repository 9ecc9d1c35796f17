#pragma once

// DPO's loss. A token's weight in the gradient depends on all of its pair, so the head goes over its chunks twice: for
// the tokens' losses, and with the logits computed again, for their gradient.

#include "graph/ops/cross_entropy.hpp"

namespace zt {
namespace op {

/// Each token's cross-entropy, or 0 without a label. Only Preference may read it.
struct TokenLoss : Loss {
  static constexpr Out losses{0};
  static constexpr Traits traits{"token loss", Reach::token, Selective::recomputes, no_addend};

  static bool fits(const NodeView& node) { return node.all_have(1, losses); }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  void spread(Spreading& node) const {
    if (node.of(logits).kind != Spread::columns) return node.by_token();
    spread_in_parts<TokenLoss>(node);
    node.give(losses, {Spread::partial});
  }
  void differentiate(const Backward& backward) const {
    backward.emit({CrossEntropy{*this, true},
                   {{logits, backward[logits]}, {parts, backward[parts]}, {CrossEntropy::gradient, backward[logits]}}});
  }
};

/// Adds the pairs' losses to the batch's sum, and leaves their gradient by each token's loss in the batch.
struct Preference {
  static constexpr In losses{0};
  static constexpr Traits traits{"preference", Reach::batch, Selective::recomputes, no_addend};
  float beta = 0;

  static bool fits(const NodeView& node) { return node.all_have(1, losses); }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(losses); }
  static Saved saved(const SizedNode& /*node*/) { return {}; }
  static void spread(Spreading& node) { node.take(losses, {.kind = Spread::gathered, .group = row_axes}); }
  static void differentiate(const Backward& /*backward*/) {}
};

}  // namespace op

/// Puts DPO's loss in the place of a finished model's cross-entropy.
void train_on_pairs(Model& model, float beta);

}  // namespace zt
