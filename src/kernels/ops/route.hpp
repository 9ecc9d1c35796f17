#pragma once

// A token's row is worked on by some `Lanes`: one on a CPU, and a warp on a GPU. They have a `size`, a `lane`, `sum`
// and `largest` over all of them, and `meet`.

#include <cfloat>
#include <cmath>

#include "kernels/operands.hpp"
#include "support/router.hpp"

namespace zt {

/// `routing` has each chosen expert's weight, which is never 0, and 0 for the others. Equal scores go to the first
/// expert.
struct RouteArgs {
  static constexpr const char* name = "route";
  Router router;
  Matrix routing, scores, logits;  ///< f32 [tokens, experts]
  Matrix choice_bias;              ///< Optional, [1, experts]: added to the scores for the choice alone.
  Matrix expert_scale;             ///< Optional, [1, experts]: a factor on the weights.

  [[nodiscard]] auto addresses() const { return addresses_of(routing, scores, logits, choice_bias, expert_scale); }
  void check(auto require) const {
    require(shaped_like(logits, {routing, scores}) && shaped(1, logits.columns, {choice_bias, expert_scale}) &&
                are_f32({routing, scores, logits}),
            "each expert has a score");
    require(is_multiple(logits.columns, router.groups) && router.groups <= Router::most_groups &&
                router.chosen <= logits.columns / router.groups * router.open_groups,
            "there are enough experts to choose from");
  }

  [[nodiscard]] ZT_PORTABLE int experts() const { return static_cast<int>(logits.columns); }

  template <class Lanes>
  ZT_IN_KERNEL void operator()(const Lanes& lanes, std::int64_t token) const {
    const float* const score = scores.floats(token);
    float* const weight = routing.floats(token);
    find_scores(lanes, token);
    // Meanwhile `weight` holds what the choice goes by, with two marks below every real key.
    constexpr float taken = -INFINITY;
    constexpr float closed = -FLT_MAX;
    for (int e = lanes.lane; e < experts(); e += Lanes::size)
      weight[e] = fmaxf(score[e] + (choice_bias ? choice_bias.at(0, e) : 0.0F), -FLT_MAX / 4);
    if (router.open_groups < router.groups) {
      const std::uint64_t open = open_groups(lanes, weight);
      for (int e = lanes.lane; e < experts(); e += Lanes::size) {
        if ((open >> (e / (experts() / router.groups)) & 1U) == 0) weight[e] = closed;
      }
    }
    for (int round = 0; round < router.chosen; ++round) {
      const int best = best_of(lanes, experts(), [&](int e) { return weight[e]; });
      if (best % Lanes::size == lanes.lane) weight[best] = taken;
    }
    float total = 0;
    for (int e = lanes.lane; e < experts(); e += Lanes::size) total += weight[e] == taken ? score[e] : 0.0F;
    const float factor = router.normalises ? router.scale / (lanes.sum(total) + 1e-20F) : router.scale;
    for (int e = lanes.lane; e < experts(); e += Lanes::size) {
      const float value = score[e] * factor * (expert_scale ? expert_scale.at(0, e) : 1.0F);
      weight[e] = weight[e] != taken ? 0.0F : fabsf(value) < FLT_MIN ? FLT_MIN : value;
    }
  }

 private:
  template <class Lanes>
  ZT_IN_KERNEL void find_scores(const Lanes& lanes, std::int64_t token) const {
    const float* const logit = logits.floats(token);
    float* const score = scores.floats(token);
    float peak = -FLT_MAX;
    for (int e = lanes.lane; e < experts(); e += Lanes::size) peak = logit[e] > peak ? logit[e] : peak;
    peak = lanes.largest(peak);
    float total = 0;
    for (int e = lanes.lane; e < experts(); e += Lanes::size)
      total += score[e] = router.sigmoid ? 1 / (1 + expf(-logit[e])) : expf(logit[e] - peak);
    const float share = router.sigmoid ? 1 : 1 / lanes.sum(total);
    for (int e = lanes.lane; e < experts(); e += Lanes::size) score[e] *= share;
  }

  /// The first index with the largest key.
  template <class Lanes, class Key>
  ZT_IN_KERNEL static int best_of(const Lanes& lanes, int count, const Key& key) {
    float most = -INFINITY;
    int best = count;
    for (int i = lanes.lane; i < count; i += Lanes::size) {
      const float own = key(i);
      best = own > most ? i : best;
      most = own > most ? own : most;
    }
    return static_cast<int>(-lanes.largest(-static_cast<float>(most == lanes.largest(most) ? best : count)));
  }

  /// A bit for each.
  template <class Lanes>
  ZT_IN_KERNEL std::uint64_t open_groups(const Lanes& lanes, const float* keys) const {
    const int size = experts() / router.groups;
    std::uint64_t open = 0;
    lanes.meet();
    for (int round = 0; round < router.open_groups; ++round) {
      open |= std::uint64_t{1} << best_of(lanes, router.groups, [&](int group) {
                float first = -FLT_MAX / 2;
                float second = first;
                for (int e = group * size; e < (group + 1) * size; ++e) {
                  second = fmaxf(second, fminf(first, keys[e]));
                  first = fmaxf(first, keys[e]);
                }
                return (open >> group & 1U) != 0 ? -INFINITY : first + second;
              });
    }
    lanes.meet();
    return open;
  }
};

struct RouteBackwardArgs {
  static constexpr const char* name = "route_backward";
  Router router;
  Matrix logits_gradient, routing, scores, routing_gradient;  ///< f32 [tokens, experts]
  Matrix scores_gradient;                                     ///< Optional.
  Matrix expert_scale;                                        ///< Optional.
  Matrix scale_terms;  ///< Optional: each token's share of expert_scale's gradient.

  [[nodiscard]] auto addresses() const {
    return addresses_of(logits_gradient, routing, scores, routing_gradient, scores_gradient, expert_scale, scale_terms);
  }
  void check(auto require) const {
    require(shaped_like(scores, {logits_gradient, routing, routing_gradient, scores_gradient, scale_terms}) &&
                shaped(1, scores.columns, {expert_scale}) &&
                are_f32({logits_gradient, routing, scores, routing_gradient, scores_gradient, scale_terms}),
            "each expert has a score");
  }

  template <class Lanes>
  ZT_IN_KERNEL void operator()(const Lanes& lanes, std::int64_t token) const {
    const auto experts = static_cast<int>(scores.columns);
    const float* const score = scores.floats(token);
    const float* const weight = routing.floats(token);
    const float* const for_weight = routing_gradient.floats(token);
    float* const result = logits_gradient.floats(token);
    float total = 0;
    float pull = 0;
    for (int e = lanes.lane; e < experts; e += Lanes::size) {
      total += weight[e] != 0 ? score[e] : 0.0F;
      pull += weight[e] != 0 ? for_weight[e] * weight[e] : 0.0F;
    }
    const float share = router.normalises ? 1 / (lanes.sum(total) + 1e-20F) : 1;
    pull = router.normalises ? lanes.sum(pull) : 0;
    float mean = 0;
    for (int e = lanes.lane; e < experts; e += Lanes::size) {
      const float scaled = weight[e] != 0 ? for_weight[e] * router.scale : 0.0F;
      if (scale_terms) scale_terms.floats(token)[e] = scaled * score[e] * share;
      result[e] = weight[e] != 0 ? ((scaled * (expert_scale ? expert_scale.at(0, e) : 1.0F)) - pull) * share : 0.0F;
      if (scores_gradient) result[e] += scores_gradient.floats(token)[e];
      mean += result[e] * score[e];
    }
    mean = lanes.sum(mean);
    for (int e = lanes.lane; e < experts; e += Lanes::size)
      result[e] = score[e] * (router.sigmoid ? result[e] * (1 - score[e]) : result[e] - mean);
  }
};

}  // namespace zt
