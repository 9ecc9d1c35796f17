#pragma once

#include <cmath>

#include "kernels/operands.hpp"

namespace zt {

/// out = -exp(log_rate) * softplus(in + bias). With `out_gradient`, `out` is multiplied by that, which makes it each
/// token's term of log_rate's gradient, and `in_gradient` is written too.
struct DecayArgs {
  static constexpr const char* name = "decay";
  Matrix out;  ///< f32
  Matrix in, log_rate, bias;
  Matrix out_gradient, in_gradient;  ///< Optional, together.

  struct Element {
    float value;
    float slope;
  };
  static ZT_PORTABLE Element at(float biased, float log_of_rate) {
    const float rate = -expf(log_of_rate);
    return {rate * (fmaxf(biased, 0) + log1pf(expf(-fabsf(biased)))), rate / (1 + expf(-biased))};
  }

  [[nodiscard]] auto addresses() const { return addresses_of(out, in, log_rate, bias, out_gradient, in_gradient); }
  void check(auto require) const {
    require(shaped_like(in, {out, out_gradient, in_gradient}) && shaped(1, in.columns, {log_rate, bias}),
            "a decay's shapes agree");
  }
};

}  // namespace zt
