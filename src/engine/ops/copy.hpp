#pragma once

#include "engine/ops/calls.hpp"

namespace zt {

inline Tensors define(const op::Copy& op, const EagerNode& node) { return {node.rounded(op.y, node[op.x])}; }

inline void launch(const op::Copy& op, const PlacedNode& node) {
  node.kernels.run(CombineArgs{node[op.y], node[op.x], node.accumulates(op.y) ? node[op.y] : Matrix{}});
}

}  // namespace zt
