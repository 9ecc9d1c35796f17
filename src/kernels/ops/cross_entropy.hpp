#pragma once

#include <cmath>

#include "kernels/operands.hpp"

namespace zt {

/// Adds each labelled row's cross-entropy to *loss_sum, if that is given. A negative label marks a row that does not
/// count. With `gradient_scale`, the logits are replaced by *gradient_scale times the gradient of that sum.
struct CrossEntropyArgs {
  static constexpr const char* name = "cross_entropy";
  Matrix logits;
  const std::int32_t* labels = nullptr;
  double* loss_sum = nullptr;
  const float* gradient_scale = nullptr;
  float cap = 0;                   ///< Unless it is 0, a logit x counts as cap * tanh(x / cap).
  float* losses = nullptr;         ///< Optional: gets each row's term of the sum.
  const float* weights = nullptr;  ///< Optional: a further factor for each labelled row's gradient.

  [[nodiscard]] ZT_PORTABLE float scale_at(std::int64_t row) const {
    return weights == nullptr ? *gradient_scale : *gradient_scale * weights[row];
  }
  [[nodiscard]] auto addresses() const {
    return addresses_of(logits, labels, loss_sum, gradient_scale, losses, weights);
  }
  void check(auto require) const {
    require(within(labels, logits.rows, {INT32_MIN, logits.columns}), "every label has a logit");
  }
};

/// For each labelled row, the largest of its logits and the sum of exp(logit - that), which is 0 if it has none.
struct PartialSoftmaxArgs {
  static constexpr const char* name = "partial_softmax";
  Matrix part;  ///< f32 [rows, 2], dense. An unlabelled row gets zeros.
  Matrix logits;
  const std::int32_t* labels = nullptr;
  float cap = 0;

  [[nodiscard]] auto addresses() const { return addresses_of(part, logits, labels); }
  void check(auto require) const {
    require(shaped(logits.rows, 2, {part}) && part.dtype == DType::f32 && part.stride == 2,
            "a row's softmax is two floats");
  }
};

/// Cross-entropy on the logits from `first_label` on, given every part's softmax. A row's loss counts where its label
/// is.
struct PartialCrossEntropyArgs : CrossEntropyArgs {
  static constexpr const char* name = "partial_cross_entropy";
  Matrix parts;  ///< f32 [parts, 2 * rows]
  std::int64_t first_label = 0;

  struct Softmax {
    float peak;
    float sum;
  };
  [[nodiscard]] ZT_PORTABLE Softmax softmax_at(std::int64_t row) const {
    const float* const pairs = static_cast<const float*>(parts.data) + (2 * row);
    Softmax whole{pairs[0], 0};
    for (std::int64_t i = 1; i < parts.rows; ++i) whole.peak = fmaxf(whole.peak, pairs[i * parts.stride]);
    for (std::int64_t i = 0; i < parts.rows; ++i)
      whole.sum += pairs[(i * parts.stride) + 1] * expf(pairs[i * parts.stride] - whole.peak);
    return whole;
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): arguments are always taken by their own type
  [[nodiscard]] auto addresses() const {
    return addresses_of(logits, labels, loss_sum, gradient_scale, losses, weights, parts);
  }
  void check(auto require) const {
    require(parts.columns == 2 * logits.rows && parts.dtype == DType::f32, "each part has a softmax for each row");
  }
};

}  // namespace zt
