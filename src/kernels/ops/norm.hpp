#pragma once

#include "kernels/operands.hpp"

namespace zt {

enum class NormKind : std::uint8_t { rms, layer };

/// out = norm(in + residual) * (weight + offset) + bias. A row is normalised in runs of weight.columns, so per head
/// if it is wider. A weight without data counts as zeros.
struct NormArgs {
  static constexpr const char* name = "norm";
  NormKind kind = NormKind::rms;
  float eps = 0;
  Matrix out, in, weight;
  Matrix bias;      ///< Optional.
  Matrix residual;  ///< Optional, with `sum`.
  Matrix sum;       ///< Receives in + residual, whose rounded value is what is normalised.
  float offset = 0;
  float* maximum = nullptr;  ///< Optional; of `out`.

  [[nodiscard]] auto addresses() const { return addresses_of(out, in, weight, bias, residual, sum, maximum); }
  void check(auto require) const {
    require(
        is_multiple(in.columns, weight.columns) && shaped_like(weight, {bias}) && shaped_like(in, {out, residual, sum}),
        "a norm's shapes agree");
    require(!residual || sum, "a norm's residual comes with room for the sum");
  }
};

/// The statistics are computed again from `in`, which is the forward's `sum` where it had one.
struct NormBackwardArgs {
  static constexpr const char* name = "norm_backward";
  NormKind kind = NormKind::rms;
  float eps = 0;
  Matrix out_gradient, in, weight;
  Matrix in_gradient;        ///< Optional.
  Matrix residual_gradient;  ///< Optional; added to in_gradient.
  Matrix weight_gradient;    ///< Optional.
  Matrix bias_gradient;      ///< Optional.
  bool accumulate = false;   ///< Of weight_gradient and bias_gradient.
  float offset = 0;
  float* maximum = nullptr;  ///< Optional; of in_gradient.

  [[nodiscard]] auto addresses() const {
    return addresses_of(out_gradient, in, weight, in_gradient, residual_gradient, weight_gradient, bias_gradient,
                        maximum);
  }
  void check(auto require) const {
    require(is_multiple(in.columns, weight.columns) && shaped_like(weight, {weight_gradient, bias_gradient}) &&
                shaped_like(in, {out_gradient, in_gradient, residual_gradient}),
            "a norm's shapes agree");
  }
};

}  // namespace zt
