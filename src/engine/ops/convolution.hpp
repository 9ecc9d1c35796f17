#pragma once

#include "engine/ops/calls.hpp"

namespace zt {
namespace aten {

inline Tensor convolution(const Tensor& x, const Tensor& weight, const Tensor& positions) {
  const Tensors taps = weight.view({x.size(1), -1}).unbind(1);
  const Tensor wide = widened(x);
  Tensor sum = wide.mul(taps.back());
  for (std::int64_t distance = 1; distance < std::ssize(taps); ++distance) {
    const Tensor earlier = wide.roll({distance}, {0}).masked_fill(positions.lt(distance).unsqueeze(1), 0);
    sum = sum.add(earlier.mul(taps[taps.size() - 1 - distance]));
  }
  return sum.to(x.scalar_type());
}

}  // namespace aten

inline Tensors define(const op::Convolution& op, const EagerNode& node) {
  return {aten::convolution(node[op.x], node[op.weight], node.per_token(node.call.batch.positions))};
}

inline void launch(const op::Convolution& op, const PlacedNode& node) {
  node.kernels.run(ConvolutionArgs{node[op.y], node[op.x], node[op.weight], node.call.batch.positions, op.transposed});
}

inline void launch(const op::ConvolutionBackward& op, const PlacedNode& node) {
  node.kernels.run(ConvolutionBackwardArgs{node[op.y_gradient], node[op.x], node[op.weight_gradient],
                                           node.call.batch.positions, node.accumulates(op.weight_gradient)});
}

template <bool backward>
void check_convolution(Trial& trial, int variant) {
  const std::vector<std::int32_t> positions = packed_positions({41, 1, 2, 3, 30});
  const Operand in = trial.random(std::ssize(positions), pick(variant, 64, 24, 21));
  const Operand weight = trial.random(1, in.columns * pick(variant, 4, 4, 3));
  const Operand for_out = trial.random(in.rows, in.columns);
  const Tensor x = leaf(host(in));
  const Tensor w = leaf(host(weight));
  const Tensor y = aten::convolution(x, w, host(positions));
  y.backward(host(for_out));
  if constexpr (backward) {
    const bool accumulate = variant != 1;
    const Operand for_weight = trial.output(1, weight.columns, accumulate ? DType::f32 : trial.dtype(), accumulate);
    trial.kernels().run(ConvolutionBackwardArgs{for_out, in, for_weight, trial.on_device(positions), accumulate});
    compare_sum(trial, "weight_gradient", for_weight, w.grad());
  } else {
    for (const bool transposed : {false, true}) {
      const Operand out = trial.output(in.rows, in.columns);
      trial.kernels().run(
          ConvolutionArgs{out, transposed ? for_out : in, weight, trial.on_device(positions), transposed});
      compare(trial, transposed ? "the transpose" : "out", out, transposed ? x.grad() : y);
    }
  }
}

inline void check(For<ConvolutionArgs> /*kernel*/, Trial& trial, int variant) {
  check_convolution<false>(trial, variant);
}
inline void check(For<ConvolutionBackwardArgs> /*kernel*/, Trial& trial, int variant) {
  check_convolution<true>(trial, variant);
}

}  // namespace zt
