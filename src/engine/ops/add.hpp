#pragma once

#include "engine/ops/calls.hpp"

namespace zt {

inline Tensors define(const op::Add& op, const EagerNode& node) { return {node[op.a].add(node[op.b])}; }

inline void launch(const op::Add& op, const PlacedNode& node) {
  node.kernels.run(CombineArgs{node[op.sum], node[op.a], node[op.b]});
}

inline void check(For<CombineArgs> /*kernel*/, Trial& trial, int variant) {
  const int columns = pick(variant, 2120, 72, 45);
  const Operand a = trial.random(5, columns);
  const Operand b = trial.random(5, columns, DType::f32);
  const Operand narrowed = trial.output(5, columns);
  trial.kernels().run(CombineArgs{.out = narrowed, .a = b});
  compare(trial, "a copy", narrowed, host(b));
  trial.kernels().run(CombineArgs{.out = b, .a = a, .b = b, .a_scale = 0.5F, .b_scale = -2});
  compare(trial, "a sum in place", b, host(a).mul(0.5).sub(host(b), 2));
  const Operand factor = trial.random(1, 1);
  trial.kernels().run(CombineArgs{.out = a, .a = a, .a_factor = factor});
  compare(trial, "a multiple", a, host(a).mul(host(factor)));
}

}  // namespace zt
