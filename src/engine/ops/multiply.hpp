#pragma once

#include "engine/ops/calls.hpp"

namespace zt {

inline Tensors define(const op::Multiply& op, const EagerNode& node) { return {node[op.a].mul(node[op.b])}; }

inline void launch(const op::Multiply& op, const PlacedNode& node) {
  node.kernels.run(ActivationArgs{Activation::identity, node[op.product], node[op.a], node[op.b]});
}

}  // namespace zt
