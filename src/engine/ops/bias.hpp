#pragma once

#include "engine/ops/calls.hpp"

namespace zt {

inline void launch(const op::Bias& op, const PlacedNode& node) {
  const Matrix x = node[op.x];
  const Matrix in_every_row{node[op.bias].data, x.dtype, x.rows, x.columns, /*stride=*/0};
  node.kernels.run(CombineArgs{node[op.y], x, in_every_row});
}

}  // namespace zt
