#pragma once

#include "engine/ops/calls.hpp"

namespace zt {

inline Tensors define(const op::Scale& op, const EagerNode& node) {
  const Tensor scaled = op.factor == 1 ? node[op.x] : node[op.x].mul(op.factor);
  return {node.has(op.by) ? scaled.mul(node[op.by]) : scaled};
}

inline void launch(const op::Scale& op, const PlacedNode& node) {
  node.kernels.run(CombineArgs{
      .out = node[op.y], .a = node[op.x], .b = node[op.addend], .a_scale = op.factor, .a_factor = node[op.by]});
}

}  // namespace zt
