#pragma once

#include "graph/ops/column_sum.hpp"
#include "graph/rules.hpp"
#include "support/router.hpp"

namespace zt {
namespace op {

struct RouteBackward {
  static constexpr In routing{0}, scores{1}, routing_gradient{2}, scores_gradient{3}, expert_scale{4};
  static constexpr Out logits_gradient{0}, scale_terms{1};
  static constexpr Traits traits{"route backward", Reach::token, Selective::recomputes, no_addend};
  Router router;

  static bool fits(const NodeView& node) {
    return node.all_have(node.columns(routing), scores, routing_gradient, scores_gradient, expert_scale,
                         logits_gradient, scale_terms);
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(scores); }
};

/// Chooses each token's experts. `routing` has their weights, and 0 for every other expert.
struct Route {
  static constexpr In logits{0}, choice_bias{1}, expert_scale{2};
  static constexpr Out routing{0}, scores{1};
  static constexpr Traits traits{"route", Reach::token, Selective::keeps, no_addend};
  Router router;

  static bool fits(const NodeView& node) {
    return node.all_have(node.columns(logits), choice_bias, expert_scale, routing, scores);
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(logits); }
  static Saved saved(const SizedNode& node) { return {.other_bytes = 4 * node.elements(logits) * size_of(DType::f32)}; }
  static void spread(Spreading& node) { node.by_token(); }
  void differentiate(const Backward& backward) const {
    using Back = RouteBackward;
    const ValueId terms =
        backward.if_needed(expert_scale) ? backward.temporary(backward.shape(backward[scores])) : ValueId();
    backward.emit({Back{router},
                   {{Back::routing, backward[routing]},
                    {Back::scores, backward[scores]},
                    {Back::routing_gradient, backward.gradient(routing)},
                    {Back::scores_gradient, backward.gradient_if_any(scores)},
                    {Back::expert_scale, backward[expert_scale]},
                    {Back::logits_gradient, backward[logits]},
                    {Back::scale_terms, terms}}});
    if (terms) backward.emit({ColumnSum{}, {{ColumnSum::x, terms}, {ColumnSum::sum, backward[expert_scale]}}});
  }
};

}  // namespace op

struct Routing {
  Value weights;
  Value scores;
};

/// The logits are in fp32. The two weights are optional, and have an element for each expert.
inline Routing route(Value logits, const Router& router, ValueId choice_bias = {}, ValueId expert_scale = {}) {
  using op::Route;
  const Routing result{logits.builder->statistic(logits.columns), logits.builder->statistic(logits.columns)};
  logits.builder->add({Route{router},
                       {{Route::logits, logits.id},
                        {Route::choice_bias, choice_bias},
                        {Route::expert_scale, expert_scale},
                        {Route::routing, result.weights.id},
                        {Route::scores, result.scores.id}}});
  return result;
}

}  // namespace zt
