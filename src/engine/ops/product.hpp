#pragma once

#include <ATen/ops/addmm.h>
#include <torch/csrc/autograd/custom_function.h>
#include "engine/ops/fp8_product.hpp"

namespace zt {
namespace aten {

inline at::Tensor multiply_widened(const at::Tensor& a, const at::Tensor& b) { return widened(a).mm(widened(b)); }

/// A 16-bit product by way of fp32, since most CPUs have no fast one. Under plain autograd the widened copy of a
/// weight would be saved for the backward pass, and ZeRO-3 could free nothing; this saves the operands themselves.
struct WidenedProduct : torch::autograd::Function<WidenedProduct> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& a, const at::Tensor& b) {
    context->save_for_backward({a, b});
    return multiply_widened(a, b);
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& gradients) {
    const std::vector<at::Tensor> saved = context->get_saved_variables();
    std::vector<at::Tensor> results(2);
    if (context->needs_input_grad(0)) results[0] = multiply_widened(gradients[0], saved[1].t());
    if (context->needs_input_grad(1)) results[1] = multiply_widened(saved[0].t(), gradients[0]);
    return results;
  }
};

/// a x b + bias, where the bias may be undefined.
inline at::Tensor product(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias) {
  if (!a.is_cpu() || !is_narrow(a)) return bias.defined() ? at::addmm(bias, a, b) : a.mm(b);
  const at::Tensor wide = WidenedProduct::apply(a, b);
  return (bias.defined() ? wide.add(bias) : wide).to(a.scalar_type());
}

}  // namespace aten

inline Tensors define(const op::Product& op, const EagerNode& node) {
  const Tensor a = op.scale == 1 ? node[op.a] : node[op.a].mul(op.scale);
  const Tensor b = op.transpose_b ? node[op.b].t() : node[op.b];
  const bool in_fp8 = op.fp8 != Fp8::off && node.call.phase != Phase::evaluate;
  if (!in_fp8 && node.values[node.node[op.y]].kind == ValueInfo::Kind::activation)
    return {aten::product(a, b, node[op.bias])};
  const Tensor wide = in_fp8 ? aten::Fp8Product::apply(a, b) : aten::WidenedProduct::apply(a, b);
  return {node.rounded(op.y, node.has(op.bias) ? wide.add(node[op.bias]) : wide)};
}

inline void launch(const op::Product& op, const PlacedNode& node) {
  const MatmulArgs product{.out = node[op.y],
                           .a = node[op.a],
                           .b = node[op.b],
                           .transpose_a = op.transpose_a,
                           .transpose_b = op.transpose_b,
                           .accumulate = node[op.addend] || node.accumulates(op.y),
                           .alpha = op.scale,
                           .bias = node[op.bias]};
  if (op.fp8 == Fp8::off) return node.kernels.run(product);
  node.kernels.run(Fp8ProductArgs{product, op.fp8, node.number(op.a_maximum), node.number(op.b_maximum),
                                  static_cast<std::byte*>(node[op.room].data)});
}

inline void check(For<MatmulArgs> /*kernel*/, Trial& trial, int variant) {
  const int m = pick(variant, 48, 40, 37);
  const int n = pick(variant, 72, 24, 29);
  const int k = pick(variant, 136, 64, 45);
  // A linear layer's forward and its two gradients; then sums into 16 bits and into fp32, with a bias.
  for (const auto& [transpose_a, transpose_b, accumulate, widens, biased] :
       {std::array{false, true, false, false, true}, std::array{false, false, false, false, false},
        std::array{true, false, true, true, false}, std::array{true, false, false, true, false},
        std::array{false, true, true, false, false}, std::array{true, true, true, true, true}}) {
    const Operand a = transpose_a ? trial.random(k, m) : trial.random(m, k);
    const Operand b = transpose_b ? trial.random(n, k) : trial.random(k, n);
    const Operand bias = biased ? trial.random(1, n) : Operand{};
    const Operand out = trial.output(m, n, widens ? DType::f32 : trial.dtype(), accumulate);
    const float alpha = 0.25F;
    trial.kernels().run(MatmulArgs{out, a, b, transpose_a, transpose_b, accumulate, alpha, bias});
    const Tensor left = (transpose_a ? host(a).t() : host(a)).mul(alpha);
    compare_sum(trial, "out", out, aten::product(left, transpose_b ? host(b).t() : host(b), host_vector(bias)));
  }
}

}  // namespace zt
