#pragma once

#include <cmath>

#include "kernels/operands.hpp"

namespace zt {

/// A pair's tokens in its micro-batch: the chosen example's up to `middle`, and the rejected one's from there. The
/// pairs of a list are in order, and one without tokens only fills a place.
struct Pair {
  std::int32_t begin = 0, middle = 0, end = 0;
  std::int32_t slot = 0;  ///< Its place in the global batch.
  float reference = 0;    ///< Its margin under the starting model.
};

/// A pair's margin is the rejected tokens' loss less the chosen ones', its reward beta x (margin - reference), and its
/// loss -log sigmoid(reward).
struct PreferenceArgs {
  static constexpr const char* name = "preference";
  const Pair* pairs = nullptr;
  std::int64_t count = 0;
  float* per_token = nullptr;  ///< Each pair's tokens' losses, which become the gradient of the pair's loss by them.
  float beta = 0;
  // These three are given together, or not at all.
  float* margins = nullptr;  ///< By slot.
  double* loss_sum = nullptr;
  double* reward_sums = nullptr;  ///< Of the rewards, and of how many are above 0.

  [[nodiscard]] auto addresses() const { return addresses_of(pairs, per_token, margins, loss_sum, reward_sums); }
  void check(auto require) const {
    require(std::all_of(pairs, pairs + count,
                        [](const Pair& pair) { return pair.begin <= pair.middle && pair.middle <= pair.end; }),
            "a pair's chosen example comes first");
  }

  [[nodiscard]] ZT_PORTABLE static float sign_at(const Pair& pair, std::int64_t token) {
    return token < pair.middle ? -1.0F : 1.0F;
  }
  /// Returns the loss's gradient by the margin. One caller for each pair `records` it.
  [[nodiscard]] ZT_PORTABLE float settle(const Pair& pair, float margin, bool records) const {
    const float reward = beta * (margin - pair.reference);
    const float small = expf(-fabsf(reward));
    if (records && margins != nullptr) {
      margins[pair.slot] = margin;
      *loss_sum += log1pf(small) + (reward < 0 ? -reward : 0);
      reward_sums[0] += reward;
      reward_sums[1] += reward > 0 ? 1 : 0;
    }
    return -beta * (reward > 0 ? small : 1) / (1 + small);
  }
};

}  // namespace zt
