#pragma once

#include "engine/ops/calls.hpp"

namespace zt {

inline void launch(const op::ColumnSum& op, const PlacedNode& node) {
  node.kernels.run(ColumnSumArgs{node[op.sum], node[op.x], node.accumulates(op.sum)});
}

inline void check(For<ColumnSumArgs> /*kernel*/, Trial& trial, int variant) {
  const Operand in = trial.random(pick(variant, 2100, 70, 1031), pick(variant, 40, 72, 13));
  const bool accumulate = variant != 1;
  const Operand out = trial.output(1, in.columns, accumulate ? DType::f32 : trial.dtype(), accumulate);
  trial.kernels().run(ColumnSumArgs{out, in, accumulate});
  compare_sum(trial, "out", out, host(in).sum(0));
}

}  // namespace zt
