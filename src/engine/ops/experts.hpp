#pragma once

#include <ATen/ops/cat.h>

#include <map>

#include "engine/ops/activate.hpp"
#include "engine/ops/expert_passes.hpp"
#include "engine/ops/product.hpp"
#include "engine/ops/route.hpp"

namespace zt {
namespace aten {

inline Tensor expert_gate(const ExpertGate& gate, const Tensor& hidden) {
  const Tensor wide = widened(hidden);
  const Tensors halves = gate.limit == 0 ? wide.chunk(2, 1) : Tensors{wide.slice(1, 0, {}, 2), wide.slice(1, 1, {}, 2)};
  if (gate.limit == 0) return activate(gate.activation, halves[0]).mul(halves[1]);
  const Tensor held = halves[0].clamp_max(gate.limit);
  return held.mul(held.mul(ExpertGate::sharpness).sigmoid()).mul(halves[1].clamp(-gate.limit, gate.limit).add(1));
}

}  // namespace aten

inline Tensors define(const op::Experts& op, const EagerNode& node) {
  // One view for each expert, so that autograd builds each weight's gradient once.
  std::map<In, Tensors> own;
  for (const In weight : op.weights) own[weight] = node.has(weight) ? node[weight].unbind(0) : Tensors(op.experts);
  const Tensor x = node[op.x];
  Tensor y = aten::widened(x).new_zeros(x.sizes());
  for (std::int64_t expert = 0; expert < op.experts; ++expert) {
    const auto apply = [&](const op::ExpertLayers::Layer& layer, const Tensor& in, const Tensor& bias) {
      const Tensor& weight = own[layer.weight][expert];
      Tensor out = aten::product(in, op.transposed ? weight : weight.t(), bias);
      if (!node.has(layer.narrowing)) return out;
      const Tensor narrow = aten::product(in, own[layer.narrowing][expert].t(), {});
      return out.add(aten::product(narrow, own[layer.widening][expert], {}), op.lora_scale);
    };
    const Tensor weights = node[op.routing].select(1, expert);
    const Tensor tokens = weights.ne(0).nonzero().flatten();
    const Tensor opened = aten::expert_gate(op.gate, apply(op.first, x.index_select(0, tokens), own[op.bias][expert]));
    const Tensor weighted = opened.mul(weights.index_select(0, tokens).unsqueeze(1)).to(x.scalar_type());
    y = y.index_add(0, tokens, aten::widened(apply(op.second, weighted, {})));
  }
  return {y.to(x.scalar_type())};
}

inline void launch(const op::Experts& op, const PlacedNode& node) { run_experts(op, node); }
inline void launch(const op::ExpertsBackward& op, const PlacedNode& node) { run_experts_backward(op, node); }

/// The second pass over some assignments to 4 of 6 experts, of which one has none and one more than a tile of rows.
struct AssignmentsTrial {
  static constexpr int first_expert = 1;
  Operand routing;
  Assignments assignments;
  Tensor tokens, experts;  ///< Of each row of the pass that has an assignment.

  AssignmentsTrial(Trial& trial, int variant) {
    const std::int64_t count = pick(variant, 150, 40, 23);
    const Tensor logits = host(trial.random(count, 6, DType::f32));
    logits.select(1, 2).add_(9);
    logits.select(1, 3).sub_(99);
    routing =
        trial.place(values_of(aten::route(logits, {.chosen = 2, .sigmoid = true}, {}, {})[0]), count, 6, DType::f32);
    assignments = {trial.on_device(std::vector<std::int32_t>(5, -1)),
                   trial.on_device(std::vector<Assignments::Source>(2 * count)),
                   trial.on_device(std::vector<std::int32_t>(2 * count, -1)),
                   4,
                   2,
                   3,
                   variant == 1 ? count : 2 * count};
    trial.kernels().run(AssignArgs{assignments, routing, first_expert});
    const Tensor pairs = host(routing)
                             .narrow(1, first_expert, 4)
                             .t()
                             .nonzero()
                             .slice(0, assignments.first, assignments.first + assignments.capacity);
    experts = pairs.select(1, 0);
    tokens = pairs.select(1, 1);
  }

  /// Room for a row of each assignment, holding random values.
  Operand rows(Trial& trial, std::int64_t columns) const { return trial.random(assignments.capacity, columns); }
  [[nodiscard]] Tensor used(const Operand& all) const { return host(all).narrow(0, 0, tokens.size(0)); }
  /// The rest must stay as they were.
  void compare_rows(Trial& trial, std::string_view name, const Operand& all, const Tensor& expected) const {
    compare(trial, name, all, at::cat({expected.detach(), host(all).slice(0, tokens.size(0))}));
  }
};

inline void check(For<AssignArgs> /*kernel*/, Trial& trial, int variant) {
  const AssignmentsTrial pass(trial, variant);
  const Operand tokens = trial.random(pass.routing.rows, pick(variant, 264, 24, 11));
  const Operand rows = pass.rows(trial, tokens.columns);
  trial.kernels().run(MoveRowsArgs{pass.assignments, rows, tokens});
  pass.compare_rows(trial, "the rows' tokens", rows, host(tokens).index_select(0, pass.tokens));
}

inline void check(For<MoveRowsArgs> /*kernel*/, Trial& trial, int variant) {
  const AssignmentsTrial pass(trial, variant);
  const Operand tokens = trial.output(pass.routing.rows, pick(variant, 264, 24, 11), trial.dtype(), variant == 1);
  const Operand rows = pass.rows(trial, tokens.columns);
  trial.kernels().run(MoveRowsArgs{pass.assignments, rows, tokens, /*back=*/true, variant == 1});
  compare_sum(trial, "tokens", tokens, host(tokens).zero_().index_add(0, pass.tokens, pass.used(rows)));
  trial.kernels().run(MoveRowsArgs{pass.assignments, rows});
  pass.compare_rows(trial, "ones", rows, pass.used(rows).fill_(1));
}

inline void check(For<ExpertGateArgs> /*kernel*/, Trial& trial, int variant) {
  const AssignmentsTrial pass(trial, variant);
  for (const ExpertGate gate : {ExpertGate{Activation::gelu_tanh}, ExpertGate{.limit = 1.3F}}) {
    const Operand out = pass.rows(trial, pick(variant, 24, 264, 11));
    const Operand in = pass.rows(trial, 2 * out.columns);
    const Operand for_out = pass.rows(trial, out.columns);
    const Operand for_in = pass.rows(trial, in.columns);
    const Operand for_routing =
        trial.place(std::vector<double>(pass.routing.values.size()), pass.routing.rows, 6, DType::f32);
    trial.kernels().run(ExpertGateArgs{gate, pass.assignments, out, in, pass.routing, for_out, for_in, for_routing});
    const Tensor x = leaf(pass.used(in));
    const Tensor routing = leaf(host(pass.routing));
    const Tensor y = aten::expert_gate(gate, x).mul(
        routing.index_select(0, pass.tokens).gather(1, pass.experts.add(pass.first_expert).unsqueeze(1)));
    y.backward(pass.used(for_out));
    pass.compare_rows(trial, "out", out, y);
    pass.compare_rows(trial, "in_gradient", for_in, x.grad());
    compare(trial, "routing_gradient", for_routing, routing.grad());
  }
}

inline void check(For<GroupedProductArgs> /*kernel*/, Trial& trial, int variant) {
  const AssignmentsTrial pass(trial, variant);
  const std::int64_t in = pick(variant, 72, 136, 37);
  const std::int64_t out = pick(variant, 24, 40, 131);
  const bool accumulate = variant == 1;
  const Operand weights = trial.random(4 * out, in);
  const Operand x = pass.rows(trial, in);
  const Operand for_y = pass.rows(trial, out);
  const Operand y = pass.rows(trial, out);
  const Operand for_x = pass.rows(trial, in);
  const Operand for_weights = trial.output(weights.rows, in, variant == 2 ? trial.dtype() : DType::f32, accumulate);
  trial.kernels().run(GroupedProductArgs{pass.assignments, y, x, weights, false, true, accumulate, 0.5F});
  trial.kernels().run(GroupedProductArgs{pass.assignments, for_x, for_y, weights, false, false, false, 0.5F});
  trial.kernels().run(GroupedProductArgs{pass.assignments, for_weights, for_y, x, true, false, accumulate, 0.5F});
  const Tensor a = leaf(pass.used(x));
  const Tensor b = leaf(host(weights));
  const Tensor product = b.view({4, out, in}).index_select(0, pass.experts).bmm(a.unsqueeze(2)).squeeze(2).mul(0.5);
  product.backward(pass.used(for_y));
  pass.compare_rows(trial, "y", y, accumulate ? product.add(pass.used(y)) : product);
  pass.compare_rows(trial, "x's gradient", for_x, a.grad());
  compare_sum(trial, "the weights' gradient", for_weights, b.grad());
}

}  // namespace zt
