#pragma once

#include "kernels/ops/update.hpp"

namespace zt {

/// With g the scaled gradient: moment += (1 - momentum) * (g - moment), and direction = g + momentum * (moment - g).
struct MomentumArgs {
  static constexpr const char* name = "muon_momentum";
  Elements direction;  ///< May lie where the gradient does, in another dtype of that size.
  Elements gradient;
  Elements moment;  ///< f32 or bf16.
  float gradient_scale = 1;
  double momentum = 0;
  RandomRounding rounding;

  [[nodiscard]] auto addresses() const { return addresses_of(direction, gradient, moment); }
  void check(auto require) const {
    require(direction.count == gradient.count && moment.count == gradient.count,
            "an update's operands have one length");
  }
};

/// Divides the values by the root of *squares, or by `least_norm` if that is larger.
struct NormaliseArgs {
  static constexpr const char* name = "muon_normalise";
  Elements values;
  const double* squares = nullptr;
  float least_norm = 0;

  /// As in PyTorch, the norm has the values' dtype.
  [[nodiscard]] ZT_PORTABLE float divisor() const {
    const float norm = fmaxf(sqrtf(static_cast<float>(*squares)), least_norm);
    return values.dtype == DType::bf16 ? from_bf16(to_bf16(norm)) : norm;
  }
  [[nodiscard]] auto addresses() const { return addresses_of(values, squares); }
  void check(auto /*require*/) const {}
};

}  // namespace zt
