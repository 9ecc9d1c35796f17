#pragma once

#include "graph/ops/route.hpp"

namespace zt {
namespace op {

/// Adds each row's balance loss and load to the batch's sums. The loss is linear in the probabilities, so the forward
/// pass yields its gradient at once.
struct Balance {
  static constexpr In scores{0}, routing{1};
  static constexpr Out scores_gradient{0}, counts{1};
  static constexpr Traits traits{"balance", Reach::place, Selective::keeps, no_addend};
  Router router;
  float weight = 0;  ///< Of a row's loss, in the sum over the rows.

  static bool fits(const NodeView& node) {
    return node.all_have(node.columns(scores), routing, scores_gradient, counts);
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(routing); }
  static Saved saved(const SizedNode& /*node*/) { return {{scores}}; }
  static void spread(Spreading& node) {
    node.by_token();
    node.take(routing, {.kind = Spread::gathered, .group = row_axes});
  }
  void differentiate(const Backward& backward) const {
    if (weight > 0) backward.pass_on(backward[scores_gradient], scores);
  }
};

}  // namespace op

inline void balance(const Routing& routing, const Router& router, float weight) {
  using op::Balance;
  Builder& builder = *routing.scores.builder;
  ++builder.model().routed_layers;
  builder.add({Balance{router, weight},
               {{Balance::scores, routing.scores.id},
                {Balance::routing, routing.weights.id},
                {Balance::scores_gradient, builder.statistic(routing.scores.columns).id},
                {Balance::counts, builder.statistic(routing.scores.columns).id}}});
}

}  // namespace zt
