#pragma once

#include <ATen/ops/layer_norm.h>
#include "engine/ops/calls.hpp"
#include "support/error.hpp"

namespace zt {
namespace aten {

/// The weight and the bias may be undefined.
inline Tensor norm(const op::Normalising& kind, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const Tensor runs = widened(x).unflatten(1, {-1, kind.width});
  const Tensor normalised = kind.centered ? at::layer_norm(runs, {kind.width}, {}, {}, kind.eps)
                                          : runs.mul(runs.square().mean({-1}, true).add(kind.eps).rsqrt());
  if (!weight.defined()) return normalised.mul(kind.offset).flatten(1).to(x.scalar_type());
  const Tensor scaled = normalised.mul(kind.offset == 0 ? weight : widened(weight).add(kind.offset));
  return (bias.defined() ? scaled.add(bias) : scaled).flatten(1).to(x.scalar_type());
}

}  // namespace aten

inline NormKind kind_of(const op::Normalising& norm) { return norm.centered ? NormKind::layer : NormKind::rms; }

inline Matrix or_zeros(const Matrix& weight, std::int64_t width) {
  return weight ? weight : Matrix{.rows = 1, .columns = width};
}

inline Tensors define(const op::Norm& op, const EagerNode& node) {
  return {aten::norm(op, node[op.x], node[op.weight], node[op.bias])};
}

inline void launch(const op::Norm& op, const PlacedNode& node) {
  node.kernels.run(NormArgs{kind_of(op), op.eps, node[op.y], node[op.x], or_zeros(node[op.weight], op.width),
                            node[op.bias], node[op.residual], node[op.sum], op.offset, node.number(op.maximum)});
}

inline void launch(const op::NormBackward& op, const PlacedNode& node) {
  const bool adds_to_weight = node.accumulates(op.weight_gradient);
  const bool adds_to_bias = node.accumulates(op.bias_gradient);
  expect(!node[op.weight_gradient] || !node[op.bias_gradient] || adds_to_weight == adds_to_bias,
         "a norm's weight and bias get their first gradients together");
  node.kernels.run(NormBackwardArgs{.kind = kind_of(op),
                                    .eps = op.eps,
                                    .out_gradient = node[op.y_gradient],
                                    .in = node[op.x],
                                    .weight = or_zeros(node[op.weight], op.width),
                                    .in_gradient = node[op.x_gradient],
                                    .residual_gradient = node[op.addend],
                                    .weight_gradient = node[op.weight_gradient],
                                    .bias_gradient = node[op.bias_gradient],
                                    .accumulate = adds_to_weight || adds_to_bias,
                                    .offset = op.offset,
                                    .maximum = node.number(op.maximum)});
}

inline op::Normalising norm_to_check(NormKind kind, int width, int variant) {
  return {kind == NormKind::layer, 1e-2F, width, pick(variant, 0.0F, 0.5F, 1.0F)};
}

/// Rows, runs in a row, and a run's width.
inline std::array<std::array<int, 3>, 2> norm_shapes(int variant) {
  using Shapes = std::array<std::array<int, 3>, 2>;
  return pick(variant, Shapes{{{11, 1, 2304}, {70, 3, 64}}}, Shapes{{{37, 1, 328}, {9, 2, 24}}},
              Shapes{{{3, 1, 8203}, {33, 3, 10}}});
}

inline void check(For<NormArgs> /*kernel*/, Trial& trial, int variant) {
  for (const auto& [rows, runs, width] : norm_shapes(variant)) {
    for (const NormKind kind : {NormKind::rms, NormKind::layer}) {
      const Operand in = trial.random(rows, std::int64_t{runs} * width);
      const op::Normalising norm = norm_to_check(kind, width, variant);
      const Operand weight = variant == 1 && runs > 1 && !norm.centered ? Operand{} : trial.random(1, width);
      const Operand bias = kind == NormKind::layer ? trial.random(1, width) : Operand{};
      const Operand residual = runs == 1 ? trial.random(rows, in.columns) : Operand{};
      const Operand sum = residual ? trial.output(rows, in.columns) : Operand{};
      const Operand out = variant == 1 ? in : trial.output(rows, in.columns);
      const MaximumTrial maximum(trial);
      trial.kernels().run(NormArgs{kind, norm.eps, out, in, or_zeros(weight, width), bias, residual, sum, norm.offset,
                                   maximum.address()});
      const Tensor x =
          residual ? host(in).add(host(residual)).to(aten::scalar_type(trial.dtype())).to(at::kDouble) : host(in);
      compare(trial, "sum", sum, x);
      const Tensor expected = aten::norm(norm, x, host_vector(weight), host_vector(bias));
      compare(trial, "out", out, expected);
      maximum.compare_with(trial, expected);
    }
  }
}

inline void check(For<NormBackwardArgs> /*kernel*/, Trial& trial, int variant) {
  for (const auto& [rows, runs, width] : norm_shapes(variant)) {
    for (const NormKind kind : {NormKind::rms, NormKind::layer}) {
      const Operand in = trial.random(rows, std::int64_t{runs} * width);
      const op::Normalising norm = norm_to_check(kind, width, variant);
      const Operand weight = variant == 1 && runs > 1 && !norm.centered ? Operand{} : trial.random(1, width);
      const Operand for_out = trial.random(rows, in.columns);
      const Operand for_residual = runs == 1 ? trial.random(rows, in.columns) : Operand{};
      const Operand for_in = variant == 1 ? for_out : trial.output(rows, in.columns);
      const bool accumulate = variant != 2;
      const bool frozen = !weight || (variant == 1 && runs == 1);
      const Operand for_weight = frozen ? Operand{} : trial.output(1, width, DType::f32, accumulate);
      const Operand for_bias = kind == NormKind::rms ? Operand{} : trial.output(1, width, trial.dtype(), accumulate);
      const MaximumTrial maximum(trial);
      trial.kernels().run(NormBackwardArgs{kind, norm.eps, for_out, in, or_zeros(weight, width), for_in, for_residual,
                                           for_weight, for_bias, accumulate, norm.offset, maximum.address()});
      const Tensor x = leaf(host(in));
      const Tensor w = weight ? leaf(host_vector(weight)) : Tensor();
      const Tensor b = for_bias ? leaf(host_vector(weight)) : Tensor();
      aten::norm(norm, x, w, b).backward(host(for_out));
      const Tensor expected = for_residual ? x.grad().add(host(for_residual)) : x.grad();
      compare(trial, "in_gradient", for_in, expected);
      maximum.compare_with(trial, expected);
      if (for_weight) compare_sum(trial, "weight_gradient", for_weight, w.grad());
      if (for_bias) compare_sum(trial, "bias_gradient", for_bias, b.grad());
    }
  }
}

}  // namespace zt
