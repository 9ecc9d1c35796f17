#pragma once

#include "engine/ops/calls.hpp"

namespace zt {

inline Tensors define(const op::Dropout& op, const EagerNode& node) {
  return {aten::dropout(node[op.x], node.draw(op.mask))};
}

inline void launch(const op::Dropout& op, const PlacedNode& node) {
  node.kernels.run(DropoutArgs{node[op.y], node[op.x], node[op.addend], node.draw(op.mask, node.first_token(op.x)),
                               node.model.options.sequence_length});
}

inline void check(For<DropoutArgs> /*kernel*/, Trial& trial, int variant) {
  constexpr std::int64_t length = 7;
  const Operand in = trial.random(3 * length, pick(variant, 136, 72, 53));
  const Operand residual = variant == 1 ? Operand{} : trial.random(in.rows, in.columns);
  const Operand out = trial.output(in.rows, in.columns);
  const Masks masks = masks_for(trial, 0.3F, 3);
  for (const Range tokens : {Range{0, 10}, Range{10, in.rows}}) {
    const auto part = [&](const Matrix& whole) { return whole ? whole.block(tokens, {0, in.columns}) : Matrix{}; };
    DropoutMask mask = masks.fused;
    mask.first = tokens.begin;
    trial.kernels().run(DropoutArgs{part(out), part(in), part(residual), mask, length});
  }
  const Tensor dropped = aten::dropout(host(in), masks.plain);
  compare(trial, "out", out, residual ? dropped.add(host(residual)) : dropped);
}

}  // namespace zt
