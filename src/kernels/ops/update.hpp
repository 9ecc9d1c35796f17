#pragma once

#include <cmath>
#include "kernels/operands.hpp"

namespace zt {

/// Moments in bf16 round up or down at random, with the odds that keep their mean. The draw depends on the key and on
/// an element's index in its whole tensor. The operands are some of a window of that tensor: see support/window.hpp.
struct RandomRounding {
  static constexpr int most_runs = 4;
  std::uint64_t key = 0;
  std::int64_t first_place = 0;
  std::int64_t period = 0;
  std::int64_t places_in_period = 0;  ///< 0 for a whole tensor.
  std::array<Range, most_runs> runs{};

  /// The indices from one of the operands' elements to the end of its run.
  [[nodiscard]] ZT_PORTABLE Range run_from(std::int64_t element) const {
    const std::int64_t place = first_place + element;
    if (places_in_period == 0) return {place, INT64_MAX};
    const std::int64_t periods = place / places_in_period;
    std::int64_t left = place - (periods * places_in_period);
    Range found;
    for (const Range& run : runs) {
      if (left >= 0 && left < run.size()) found = Range{run.begin + left, run.end}.shifted(periods * period);
      left -= run.size();
    }
    return found;
  }
  /// The low half is for the first moment, and the high half for the second.
  [[nodiscard]] ZT_PORTABLE std::uint32_t bits_at(std::int64_t index) const {
    return dropout_bits(key, static_cast<std::uint32_t>(index));
  }
};

/// A value that bf16 holds exactly.
ZT_PORTABLE float rounded_at_random(float value, std::uint32_t bits) {
  return float_of((bits_of(value) + (bits & 0xffffU)) & 0xffff0000U);
}

/// One step of torch.optim.AdamW, or of torch.optim.SGD, on gradient * gradient_scale.
struct UpdateArgs {
  Elements master;         ///< f32.
  Elements weights;        ///< Optional: receives the new values in 16 bits.
  Elements gradient;       ///< Any dtype.
  Elements first_moment;   ///< f32 or bf16. Optional for SGD, where it is the momentum buffer and starts at zero.
  Elements second_moment;  ///< Likewise. AdamW only.
  float gradient_scale = 1;
  double lr = 0;
  double weight_decay = 0;
  double beta1 = 0;  ///< SGD's momentum.
  double beta2 = 0;
  double eps = 0;
  std::int64_t step = 1;  ///< Counts updates from 1, for the bias correction.
  RandomRounding rounding;

  [[nodiscard]] auto addresses() const { return addresses_of(master, weights, gradient, first_moment, second_moment); }
  void check(auto require) const {
    const auto fits = [&](Elements state) { return state.data == nullptr || state.count == master.count; };
    require(fits(weights) && fits(gradient) && fits(first_moment) && fits(second_moment),
            "an update's operands have one length");
    require(master.dtype == DType::f32 && first_moment.dtype != DType::f16 &&
                (second_moment.data == nullptr || second_moment.dtype == first_moment.dtype),
            "master weights are f32, and moments f32 or bf16");
  }
};

struct AdamwArgs : UpdateArgs {
  static constexpr const char* name = "adamw";
};

struct SgdArgs : UpdateArgs {
  static constexpr const char* name = "sgd";
};

// What is computed for one element. CUDA calls these; the CPU's vector code is tested against them.

/// The constants of one AdamW step. Like PyTorch we derive them in double, since 1 - 0.999F is off by 1e-5.
struct AdamwCoefficients {
  float gradient_scale = 1;
  float weight_kept = 1;  ///< 1 - lr * weight_decay
  float first_rate = 0;   ///< 1 - beta1
  float second_kept = 0;  ///< beta2
  float second_rate = 0;  ///< 1 - beta2
  float step_size = 0;    ///< lr / (1 - beta1^step)
  float root_scale = 1;   ///< 1 / sqrt(1 - beta2^step)
  float eps = 0;
};

inline AdamwCoefficients adamw_coefficients(const UpdateArgs& args) {
  const auto step = static_cast<double>(args.step);
  return {.gradient_scale = args.gradient_scale,
          .weight_kept = static_cast<float>(1 - (args.lr * args.weight_decay)),
          .first_rate = static_cast<float>(1 - args.beta1),
          .second_kept = static_cast<float>(args.beta2),
          .second_rate = static_cast<float>(1 - args.beta2),
          .step_size = static_cast<float>(args.lr / (1 - std::pow(args.beta1, step))),
          .root_scale = static_cast<float>(1 / std::sqrt(1 - std::pow(args.beta2, step))),
          .eps = static_cast<float>(args.eps)};
}

/// Updates the two moments, and returns the new weight.
ZT_PORTABLE float adamw_update(const AdamwCoefficients& with, float weight, float gradient, float& first_moment,
                               float& second_moment) {
  gradient *= with.gradient_scale;
  first_moment += with.first_rate * (gradient - first_moment);
  second_moment = (with.second_kept * second_moment) + (with.second_rate * gradient * gradient);
  const float denominator = (sqrtf(second_moment) * with.root_scale) + with.eps;
  return (weight * with.weight_kept) - (with.step_size * (first_moment / denominator));
}

struct SgdCoefficients {
  float gradient_scale = 1;
  float weight_decay = 0;
  float momentum = 0;
  float lr = 0;
};

inline SgdCoefficients sgd_coefficients(const UpdateArgs& args) {
  return {.gradient_scale = args.gradient_scale,
          .weight_decay = static_cast<float>(args.weight_decay),
          .momentum = static_cast<float>(args.beta1),
          .lr = static_cast<float>(args.lr)};
}

/// Updates the momentum buffer, and returns the new weight. Without a buffer, pass a zero.
ZT_PORTABLE float sgd_update(const SgdCoefficients& with, float weight, float gradient, float& buffer) {
  buffer = (with.momentum * buffer) + ((gradient * with.gradient_scale) + (with.weight_decay * weight));
  return weight - (with.lr * buffer);
}

}  // namespace zt
