#pragma once

#include <limits>

#include "engine/ops/calls.hpp"

namespace zt {
namespace aten {

/// The routing and the scores. The last two arguments may be undefined.
inline Tensors route(const Tensor& logits, const Router& router, const Tensor& choice_bias,
                     const Tensor& expert_scale) {
  const Tensor scores = router.sigmoid ? logits.sigmoid() : logits.softmax(-1);
  const auto marks_of_best = [](const Tensor& keys, int count) {
    return keys.new_zeros(keys.sizes())
        .scatter(-1, keys.argsort(/*stable=*/true, -1, /*descending=*/true).narrow(-1, 0, count), 1);
  };
  Tensor keys = choice_bias.defined() ? scores.detach().add(choice_bias) : scores.detach();
  if (router.open_groups < router.groups) {
    const Tensor groups = keys.unflatten(1, {router.groups, -1});
    const Tensor open = marks_of_best(std::get<0>(groups.topk(2)).sum(-1), router.open_groups);
    keys = groups.masked_fill(open.eq(0).unsqueeze(-1), -std::numeric_limits<double>::infinity()).flatten(1);
  }
  const Tensor chosen = marks_of_best(keys, router.chosen);
  Tensor weights = scores.mul(chosen);
  if (router.normalises) weights = weights.div(weights.sum(-1, true).add(1e-20));
  weights = weights.mul(router.scale);
  if (expert_scale.defined()) weights = weights.mul(expert_scale);
  return {weights.add(chosen.mul(weights.eq(0)).mul(std::numeric_limits<float>::min())), scores};
}

}  // namespace aten

inline Tensors define(const op::Route& op, const EagerNode& node) {
  return aten::route(node[op.logits], op.router, node[op.choice_bias], node[op.expert_scale]);
}

inline void launch(const op::Route& op, const PlacedNode& node) {
  node.kernels.run(RouteArgs{op.router, node[op.routing], node[op.scores], node[op.logits], node[op.choice_bias],
                             node[op.expert_scale]});
}

inline void launch(const op::RouteBackward& op, const PlacedNode& node) {
  node.kernels.run(RouteBackwardArgs{op.router, node[op.logits_gradient], node[op.routing], node[op.scores],
                                     node[op.routing_gradient], node[op.scores_gradient], node[op.expert_scale],
                                     node[op.scale_terms]});
}

template <bool backward>
void check_route(Trial& trial, int variant) {
  const auto router =
      pick<Router>(variant, {.chosen = 8, .sigmoid = true, .scale = 2.5F, .groups = 8, .open_groups = 3}, {.chosen = 2},
                   {.chosen = 3, .normalises = false});
  const Operand logits = trial.random(11, pick(variant, 72, 8, 37), DType::f32);
  const Operand bias = variant == 0 ? trial.random(1, logits.columns, DType::f32, 0.2F) : Operand{};
  const Operand scale = variant == 1 ? trial.random(1, logits.columns) : Operand{};
  const auto output = [&] { return trial.output(logits.rows, logits.columns, DType::f32); };
  const Operand routing = output();
  const Operand scores = output();
  trial.kernels().run(RouteArgs{router, routing, scores, logits, bias, scale});
  const Tensor x = leaf(host(logits));
  const Tensor factors = scale ? leaf(host(scale).expand_as(x).clone()) : Tensor();
  const Tensors results = aten::route(x, router, host(bias), factors);
  compare(trial, "routing", routing, results[0]);
  compare(trial, "scores", scores, results[1]);
  if constexpr (backward) {
    const Operand for_routing = trial.random(logits.rows, logits.columns, DType::f32);
    const Operand for_scores = trial.random(logits.rows, logits.columns, DType::f32);
    const Operand for_logits = output();
    const Operand terms = scale ? output() : Operand{};
    trial.kernels().run(RouteBackwardArgs{router, for_logits, routing, scores, for_routing, for_scores, scale, terms});
    results[0].mul(host(for_routing)).add(results[1].mul(host(for_scores))).sum().backward();
    compare(trial, "logits_gradient", for_logits, x.grad());
    if (scale) compare(trial, "scale_terms", terms, factors.grad());
  }
}

inline void check(For<RouteArgs> /*kernel*/, Trial& trial, int variant) { check_route<false>(trial, variant); }
inline void check(For<RouteBackwardArgs> /*kernel*/, Trial& trial, int variant) { check_route<true>(trial, variant); }

}  // namespace zt
