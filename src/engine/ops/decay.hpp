#pragma once

#include <ATen/ops/softplus.h>

#include "engine/ops/calls.hpp"

namespace zt {
namespace aten {

inline Tensor log_decay(const Tensor& x, const Tensor& log_rate, const Tensor& bias) {
  return at::softplus(widened(x).add(bias)).mul(widened(log_rate).exp().neg());
}

}  // namespace aten

inline Tensors define(const op::Decay& op, const EagerNode& node) {
  return {aten::log_decay(node[op.x], node[op.log_rate], node[op.bias])};
}

inline void launch(const op::Decay& op, const PlacedNode& node) {
  node.kernels.run(DecayArgs{node[op.y], node[op.x], node[op.log_rate], node[op.bias]});
}

inline void launch(const op::DecayBackward& op, const PlacedNode& node) {
  node.kernels.run(DecayArgs{node[op.log_rate_terms], node[op.x], node[op.log_rate], node[op.bias], node[op.y_gradient],
                             node[op.x_gradient]});
}

inline void check(For<DecayArgs> /*kernel*/, Trial& trial, int variant) {
  const Operand in = trial.random(9, pick(variant, 32, 48, 3), trial.dtype(), 4);
  const Operand log_rate = trial.random(1, in.columns);
  const Operand bias = trial.random(1, in.columns);
  const Operand for_out = variant == 1 ? Operand{} : trial.random(in.rows, in.columns, DType::f32);
  const Operand for_in = for_out ? trial.output(in.rows, in.columns) : Operand{};
  const Operand out = trial.output(in.rows, in.columns, DType::f32);
  trial.kernels().run(DecayArgs{out, in, log_rate, bias, for_out, for_in});
  const Tensor x = leaf(host(in));
  const Tensor y = aten::log_decay(x, host(log_rate), host(bias));
  compare(trial, "out", out, for_out ? y.mul(host(for_out)) : y);
  if (!for_out) return;
  y.backward(host(for_out));
  compare(trial, "in_gradient", for_in, x.grad());
}

}  // namespace zt
