#pragma once

#include "kernels/operands.hpp"
#include "support/router.hpp"

namespace zt {

/// A row's balance loss is E x sum(f x P) over the E experts, where f is the share of its real tokens that chose an
/// expert, and P their mean probability for it. Its load is the largest f over the mean one. For some tokens of a
/// micro-batch, this adds their shares of both to `sums`, and writes the loss's gradient by their scores.
struct BalanceArgs {
  static constexpr const char* name = "balance";
  Router router;
  Matrix gradient, scores;  ///< f32 [some tokens, experts]
  Matrix counts;            ///< Room of that shape. Its row r is for the r-th row that those tokens touch.
  Matrix routing;           ///< f32 [all tokens, experts]
  std::int64_t first_token = 0;
  std::int64_t sequence_length = 1;
  const std::int32_t* real_tokens = nullptr;  ///< For each row, how many come before its padding.
  const float* gradient_scale = nullptr;      ///< Times `weight`.
  float weight = 0;
  double* sums = nullptr;  ///< Optional: of the loss, and of the load.

  [[nodiscard]] auto addresses() const {
    return addresses_of(gradient, scores, counts, routing, real_tokens, gradient_scale, sums);
  }
  void check(auto require) const {
    require(shaped_like(scores, {gradient, counts}) && routing.columns == scores.columns &&
                first_token + scores.rows <= routing.rows && is_multiple(routing.rows, sequence_length) &&
                are_f32({gradient, scores, counts, routing}),
            "the scores are of some tokens of whole rows");
  }

  [[nodiscard]] ZT_PORTABLE Range rows() const {
    return {first_token / sequence_length, ceil_div(first_token + scores.rows, sequence_length)};
  }

  struct Shares {
    float loss = 0;
    float load = 0;
  };

  /// Once the counts are there. See route.hpp for `Lanes`.
  template <class Lanes>
  ZT_IN_KERNEL Shares balance_token(const Lanes& lanes, std::int64_t token) const {
    const auto experts = static_cast<int>(scores.columns);
    const std::int64_t row = (first_token + token) / sequence_length;
    const float* const score = scores.floats(token);
    const float* const count = counts.floats(row - rows().begin);
    const auto real = static_cast<float>(real_tokens[row]);
    const float factor =
        (first_token + token) % sequence_length < real_tokens[row] ? static_cast<float>(experts) / (real * real) : 0.0F;
    float total = 0;
    float mean = 0;
    float busiest = 0;
    for (int e = lanes.lane; e < experts; e += Lanes::size) {
      total += score[e];
      mean += count[e] * score[e];
      busiest = count[e] > busiest ? count[e] : busiest;
    }
    const float share = 1 / (lanes.sum(total) + 1e-20F);
    mean = lanes.sum(mean) * share;
    const float scale = *gradient_scale * weight * factor * share;
    for (int e = lanes.lane; e < experts; e += Lanes::size) gradient.floats(token)[e] = scale * (count[e] - mean);
    return {factor * mean, factor * lanes.largest(busiest) / static_cast<float>(router.chosen)};
  }
};

}  // namespace zt
