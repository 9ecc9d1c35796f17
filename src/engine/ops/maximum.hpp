#pragma once

#include "engine/ops/calls.hpp"

namespace zt {

inline void launch(const op::Maximum& op, const PlacedNode& node) {
  node.kernels.run(MaximumArgs{node[op.x], node.number(op.maximum)});
}

inline void check(For<MaximumArgs> /*kernel*/, Trial& trial, int variant) {
  const Operand values = trial.random(pick(variant, 9, 40, 3), pick(variant, 2120, 8, 333));
  const MaximumTrial maximum(trial);
  trial.kernels().run(MaximumArgs{values, maximum.address()});
  compare(trial, "maximum", maximum.operand, host(values).abs().max());
}

}  // namespace zt
