#pragma once

#include "kernels/operands.hpp"

namespace zt {

/// Adds each labelled row's cross-entropy to *loss_sum. A negative label marks a row that does not count.
/// With `gradient_scale`, the logits are replaced by *gradient_scale times the gradient of that sum.
struct CrossEntropyArgs {
  static constexpr const char* name = "cross_entropy";
  Matrix logits;
  const std::int32_t* labels = nullptr;
  double* loss_sum = nullptr;
  const float* gradient_scale = nullptr;
  float cap = 0;  ///< Unless it is 0, a logit x counts as cap * tanh(x / cap).

  [[nodiscard]] auto addresses() const { return addresses_of(logits, labels, loss_sum, gradient_scale); }
  void check(auto require) const {
    require(within(labels, logits.rows, {INT32_MIN, logits.columns}), "every label has a logit");
  }
};

}  // namespace zt
