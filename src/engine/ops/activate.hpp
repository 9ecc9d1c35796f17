#pragma once

#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include "engine/ops/calls.hpp"

namespace zt {
namespace aten {

inline at::Tensor activate(Activation activation, const at::Tensor& x) {
  switch (activation) {
    case Activation::silu:
      return at::silu(x);
    case Activation::gelu:
      return at::gelu(x);
    case Activation::gelu_tanh:
      return at::gelu(x, "tanh");
    case Activation::relu:
      return x.relu();
    case Activation::sigmoid:
      return x.sigmoid();
    case Activation::identity:
      break;
  }
  return x;
}

}  // namespace aten

inline Tensors define(const op::Activate& op, const EagerNode& node) {
  return {aten::activate(op.function, node[op.x])};
}

inline void launch(const op::Activate& op, const PlacedNode& node) {
  node.kernels.run(ActivationArgs{op.function, node[op.y], node[op.x], node[op.factor], node.number(op.maximum)});
}

inline void launch(const op::ActivateBackward& op, const PlacedNode& node) {
  node.kernels.run(ActivationBackwardArgs{op.function, node[op.y_gradient], node[op.x], node[op.x_gradient],
                                          node[op.factor], node[op.factor_gradient], node.number(op.maximum)});
}

template <bool backward>
void check_activation(Trial& trial, int variant) {
  for (const Activation activation : {Activation::identity, Activation::silu, Activation::gelu, Activation::gelu_tanh,
                                      Activation::relu, Activation::sigmoid}) {
    const Operand in = trial.random(7, pick(variant, 328, 72, 53), trial.dtype(), 2);
    const Operand factor = variant == 1 ? Operand{} : trial.random(in.rows, in.columns);
    const Operand result = trial.output(in.rows, in.columns);
    const Tensor x = leaf(host(in));
    const Tensor y = factor ? leaf(host(factor)) : Tensor();
    const Tensor out = factor ? aten::activate(activation, x).mul(y) : aten::activate(activation, x);
    const MaximumTrial maximum(trial);
    if constexpr (backward) {
      const Operand for_out = trial.random(in.rows, in.columns);
      trial.kernels().run(ActivationBackwardArgs{activation, for_out, in, result, factor, /*factor_gradient=*/factor,
                                                 maximum.address()});
      out.backward(host(for_out));
      compare(trial, "in_gradient", result, x.grad());
      if (factor) compare(trial, "factor_gradient", factor, y.grad());
      maximum.compare_with(trial, factor ? x.grad().abs().maximum(y.grad().abs()) : x.grad());
    } else {
      trial.kernels().run(ActivationArgs{activation, result, in, factor, maximum.address()});
      maximum.compare_with(trial, out);
      compare(trial, "out", result, out);
    }
  }
}

inline void check(For<ActivationArgs> /*kernel*/, Trial& trial, int variant) {
  check_activation<false>(trial, variant);
}
inline void check(For<ActivationBackwardArgs> /*kernel*/, Trial& trial, int variant) {
  check_activation<true>(trial, variant);
}

}  // namespace zt
