#pragma once

#include "engine/ops/calls.hpp"

namespace zt {

inline Tensors define(const op::Split& op, const EagerNode& node) {
  std::vector<std::int64_t> widths;
  widths.reserve(node.node.outputs.size());
  for (const ValueId part : node.node.outputs) widths.push_back(node.values[part].columns);
  return node[op.whole].split_with_sizes(widths, 1);
}

// The parts lie within the whole already.
inline void launch(const op::Split& /*op*/, const PlacedNode& /*node*/) {}
inline void launch(const op::Join& /*op*/, const PlacedNode& /*node*/) {}

}  // namespace zt
