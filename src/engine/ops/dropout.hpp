#pragma once

#include "engine/ops/calls.hpp"

namespace zt {

inline Tensors define(const op::Dropout& op, const EagerNode& node) {
  return {aten::dropout(node[op.x], node.draw(op.mask))};
}

inline void launch(const op::Dropout& op, const PlacedNode& node) {
  node.kernels.run(DropoutArgs{node[op.y], node[op.x], node[op.addend], node.draw(op.mask), node.sequence_length()});
}

inline void check(For<DropoutArgs> /*kernel*/, Trial& trial, int variant) {
  constexpr std::int64_t length = 7;
  const Operand in = trial.random(3 * length, pick(variant, 136, 72, 53));
  const Operand residual = variant == 1 ? Operand{} : trial.random(in.rows, in.columns);
  const Operand out = trial.output(in.rows, in.columns);
  const Masks masks = masks_for(trial, 0.3F, 3);
  trial.kernels().run(DropoutArgs{out, in, residual, masks.fused, length});
  const Tensor dropped = aten::dropout(host(in), masks.plain);
  compare(trial, "out", out, residual ? dropped.add(host(residual)) : dropped);
}

}  // namespace zt
