#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "engine/ops/calls.hpp"

namespace zt {
namespace aten {

/// In fp32, as an fp8 product takes it.
inline Tensor rounded_to_fp8(const Tensor& x, bool gradient) {
  const double largest = fp8_format(gradient).largest;
  const Tensor wide = x.to(at::kFloat);
  const Tensor scale = wide.abs().max().to(at::kDouble).clamp_min(1e-12).reciprocal().mul(largest).to(at::kFloat);
  return wide.mul(scale)
      .clamp(-largest, largest)
      .to(gradient ? at::kFloat8_e5m2 : at::kFloat8_e4m3fn)
      .to(at::kFloat)
      .div(scale);
}

/// a x b in fp32, where each operand of this product and of its two gradients is rounded.
struct Fp8Product : torch::autograd::Function<Fp8Product> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& a, const Tensor& b) {
    context->save_for_backward({a, b});
    return rounded_to_fp8(a, false).mm(rounded_to_fp8(b, false));
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    const Tensor gradient = rounded_to_fp8(gradients[0], true);
    Tensors results(2);
    if (context->needs_input_grad(0)) results[0] = gradient.mm(rounded_to_fp8(saved[1], false).t());
    if (context->needs_input_grad(1)) results[1] = rounded_to_fp8(saved[0], false).t().mm(gradient);
    return results;
  }
};

}  // namespace aten

inline void check(For<Fp8ProductArgs> /*kernel*/, Trial& trial, int variant) {
  const int m = pick(variant, 48, 80, 37);
  const int n = pick(variant, 80, 32, 29);
  const int k = pick(variant, 144, 64, 75);
  // A linear layer's forward with its bias, its input's gradient, and its weight's in both layouts.
  for (const auto& [kind, transpose_a, transpose_b, accumulate] :
       {std::tuple(Fp8::forward, false, true, false), std::tuple(Fp8::a_is_gradient, false, false, variant == 1),
        std::tuple(Fp8::a_is_gradient, true, false, true), std::tuple(Fp8::b_is_gradient, true, false, false)}) {
    const Operand a = transpose_a ? trial.random(k, m) : trial.random(m, k);
    const Operand b = transpose_b ? trial.random(n, k) : trial.random(k, n);
    const Operand bias = kind == Fp8::forward ? trial.random(1, n) : Operand{};
    const Operand out = trial.output(m, n, transpose_a ? DType::f32 : trial.dtype(), accumulate);
    const auto maximum_of = [&](const Operand& operand) {
      return trial.on_device(std::vector{host(operand).abs().max().item<float>()});
    };
    const std::vector<std::byte> room(fp8_operand_bytes(m, k, false) + fp8_operand_bytes(n, k, false));
    trial.kernels().run(Fp8ProductArgs{{out, a, b, transpose_a, transpose_b, accumulate, 1, bias},
                                       kind,
                                       maximum_of(a),
                                       maximum_of(b),
                                       trial.on_device(room)});
    const Tensor left = aten::rounded_to_fp8(transpose_a ? host(a).t() : host(a), kind == Fp8::a_is_gradient);
    const Tensor right = aten::rounded_to_fp8(transpose_b ? host(b).t() : host(b), kind == Fp8::b_is_gradient);
    const Tensor sum = host(out).nan_to_num(0).add(left.mm(right));
    // Tensor cores keep about 14 bits of their partial sums of fp8, and another rounding of the operands would be off
    // by 2^-5.
    compare(trial, "out", out, bias ? sum.add(host(bias)) : sum, out.dtype == DType::f32 ? 100 : 1);
  }
}

}  // namespace zt
