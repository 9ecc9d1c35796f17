#pragma once

#include "engine/ops/calls.hpp"

namespace zt {

inline void launch(const op::Copy& op, const PlacedNode& node) {
  node.kernels.run(CombineArgs{node[op.y], node[op.x], node.accumulates(op.y) ? node[op.y] : Matrix{}});
}

}  // namespace zt
