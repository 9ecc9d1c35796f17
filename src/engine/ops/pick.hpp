#pragma once

#include "engine/ops/calls.hpp"

namespace zt {
namespace aten {

inline Tensor pick(const Tensor& x, const Picking& picking, std::int64_t columns) {
  const std::int64_t heads = columns / picking.to_width;
  const Tensor by_head = x.unflatten(1, {-1, picking.from_width});
  const Tensor from = heads == 1 ? by_head.sum(1, true) : by_head.expand({-1, heads, -1});
  Tensor result = x.new_zeros({x.size(0), heads, picking.to_width});
  for (const Strand& strand : picking.strands) {
    if (strand.count == 0) continue;
    const auto end = [&](std::int64_t first, std::int64_t step) { return first + ((strand.count - 1) * step) + 1; };
    result = result.slice_scatter(from.slice(2, strand.from, end(strand.from, strand.from_step), strand.from_step), 2,
                                  strand.to, end(strand.to, strand.to_step), strand.to_step);
  }
  return result.flatten(1);
}

}  // namespace aten

inline Tensors define(const op::Pick& op, const EagerNode& node) {
  return {aten::pick(node[op.x], op.picking, node.columns(op.y))};
}

inline void launch(const op::Pick& op, const PlacedNode& node) {
  node.kernels.run(PickArgs{node[op.y], node[op.x], node[op.addend], op.picking});
}

inline void check(For<PickArgs> /*kernel*/, Trial& trial, int variant) {
  const Picking forward{41, 48, {{{33, 0, 4, 2}, {34, 4, 4, 2}, {0, 8, 33}}}};
  for (const Picking& picking : {forward, forward.reversed()}) {
    const Operand in = trial.random(5, std::int64_t{picking.from_width} * pick(variant, 3, 1, 3));
    const Operand out =
        trial.output(5, std::int64_t{picking.to_width} * pick(variant, 3, 3, 1), trial.dtype(), variant == 1);
    trial.kernels().run(PickArgs{out, in, variant == 1 ? out : Operand{}, picking});
    compare_sum(trial, "out", out, aten::pick(host(in), picking, out.columns));
  }
}

}  // namespace zt
