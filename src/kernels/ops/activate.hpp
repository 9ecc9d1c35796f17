#pragma once

#include <cmath>
#include "kernels/operands.hpp"
#include "support/activation.hpp"

namespace zt {

/// out = activation(in) * factor. With a factor it is SwiGLU, or under `identity` a plain product.
struct ActivationArgs {
  static constexpr const char* name = "activation";
  Activation activation = Activation::silu;
  Matrix out, in;
  Matrix factor;             ///< Optional.
  float* maximum = nullptr;  ///< Optional.

  [[nodiscard]] auto addresses() const { return addresses_of(out, in, factor, maximum); }
  void check(auto require) const { require(shaped_like(in, {out, factor}), "an activation's operands have one shape"); }
};

struct ActivationBackwardArgs {
  static constexpr const char* name = "activation_backward";
  Activation activation = Activation::silu;
  Matrix out_gradient, in, in_gradient;
  Matrix factor, factor_gradient;  ///< Optional, together.
  float* maximum = nullptr;        ///< Optional; of both gradients.

  [[nodiscard]] auto addresses() const {
    return addresses_of(out_gradient, in, in_gradient, factor, factor_gradient, maximum);
  }
  void check(auto require) const {
    require(shaped_like(in, {out_gradient, in_gradient, factor, factor_gradient}),
            "an activation's operands have one shape");
  }
};

// What is computed for one element. CUDA calls these; the CPU's vector code is tested against them.

inline constexpr float inverse_sqrt_2 = 0.70710678118654752F;
inline constexpr float inverse_sqrt_2_pi = 0.39894228040143268F;
/// GELU's tanh form is x * sigmoid(gelu_linear * x + gelu_cubic * x^3), which does not cancel for negative x.
inline constexpr float gelu_linear = 1.5957691216057308F;
inline constexpr float gelu_cubic = 0.071354816272600250F;

ZT_PORTABLE float sigmoid(float x) { return 1.0F / (1.0F + expf(-x)); }

ZT_PORTABLE float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::silu:
      return x * sigmoid(x);
    case Activation::gelu:
      return 0.5F * x * erfcf(-x * inverse_sqrt_2);
    case Activation::gelu_tanh:
      return x * sigmoid(x * (gelu_linear + (gelu_cubic * x * x)));
    case Activation::relu:
      return x < 0 ? 0.0F : x;  // This way round, a NaN stays a NaN.
    case Activation::sigmoid:
      return sigmoid(x);
    default:
      return x;
  }
}

/// The derivative of `activate` at x.
ZT_PORTABLE float activation_slope(Activation activation, float x) {
  switch (activation) {
    case Activation::silu: {
      const float gate = sigmoid(x);
      return gate * (1.0F + (x * (1.0F - gate)));
    }
    case Activation::gelu:
      return (0.5F * erfcf(-x * inverse_sqrt_2)) + (x * inverse_sqrt_2_pi * expf(-0.5F * x * x));
    case Activation::gelu_tanh: {
      // One minus the sigmoid would cancel, and the factor beside it is large.
      const float inner = x * (gelu_linear + (gelu_cubic * x * x));
      return sigmoid(inner) * (1.0F + (x * sigmoid(-inner) * (gelu_linear + (3.0F * gelu_cubic * x * x))));
    }
    case Activation::relu:
      return x <= 0 ? 0.0F : 1.0F;
    case Activation::sigmoid:
      return sigmoid(x) * sigmoid(-x);
    default:
      return 1.0F;
  }
}

}  // namespace zt
