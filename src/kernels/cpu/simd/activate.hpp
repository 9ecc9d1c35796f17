#pragma once

#include "kernels/cpu/simd/simd.hpp"
#include "kernels/ops/activate.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

struct Activated {
  Vec value;
  Vec slope;
};

HWY_INLINE Activated logistic(Vec x) {
  const Vec small = exponential(hn::Neg(hn::Abs(x)));
  const Vec upper = all(1) / (all(1) + small);
  const Vec lower = small * upper;
  return {hn::IfThenElse(x < all(0), lower, upper), lower * upper};
}

/// x * sigmoid(inner), given the derivative of `inner`.
HWY_INLINE Activated gated(Vec x, Vec inner, Vec inner_slope) {
  const Activated gate = logistic(inner);
  return {x * gate.value, hn::MulAdd(x * gate.slope, inner_slope, gate.value)};
}

/// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7.
HWY_INLINE Activated gelu(Vec x) {
  const Vec bell = exponential(all(-0.5F) * x * x);
  const Vec t = all(1) / hn::MulAdd(hn::Abs(x), all(0.3275911F * inverse_sqrt_2), all(1));
  Vec series = hn::MulAdd(t, all(1.061405429F), all(-1.453152027F));
  series = hn::MulAdd(series, t, all(1.421413741F));
  series = hn::MulAdd(series, t, all(-0.284496736F));
  series = hn::MulAdd(series, t, all(0.254829592F));
  const Vec tail = all(0.5F) * series * t * bell;
  const Vec below = hn::IfThenElse(x < all(0), tail, all(1) - tail);
  return {x * below, hn::MulAdd(x * all(inverse_sqrt_2_pi), bell, below)};
}

HWY_INLINE Activated activated(Activation activation, Vec x) {
  if (HWY_LIKELY(activation == Activation::silu)) return gated(x, x, all(1));
  if (activation == Activation::gelu) return gelu(x);
  if (activation == Activation::gelu_tanh) {
    return gated(x, x * hn::MulAdd(x * x, all(gelu_cubic), all(gelu_linear)),
                 hn::MulAdd(x * x, all(3 * gelu_cubic), all(gelu_linear)));
  }
  if (activation == Activation::relu) {
    return {hn::IfThenZeroElse(x < all(0), x), hn::IfThenZeroElse(x <= all(0), all(1))};
  }
  return activation == Activation::sigmoid ? logistic(x) : Activated{x, all(1)};
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
