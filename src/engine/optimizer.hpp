#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "config/config.hpp"
#include "engine/rank_state.hpp"

namespace zt {

struct OptimizerStep {
  double gradient_scale = 1;
  double lr = 0;
  std::int64_t number = 1;  ///< Counts updates from 1.
};

/// The elementwise part of a step, on whichever side holds the state. The host's work follows Agree, and so the
/// device's.
class Optimizer {
 public:
  Optimizer(const Config& config, const RankState& memory, Device& device);

  /// Adds the squares of the gradients that the rank answers for to a sum on the device, or returns those that the host
  /// holds.
  double add_squares(double* on_device);
  void apply(const Momentum& momentum, const OptimizerStep& step);
  void apply(const Update& update, const OptimizerStep& step);
  /// Ends a step's updates.
  void finish();

 private:
  /// Calls work(kernels, part) until all of a slice is done, with its master weights or its moments, or both, in reach.
  template <class Work>
  void in_reach(const StateSlice& slice, bool with_master, bool with_moments, const Work& work);
  void await_moves();
  [[nodiscard]] RandomRounding rounding_for(const StateSlice& slice, const OptimizerStep& step) const;

  const Config& config_;
  const RankState& memory_;
  Device& device_;
  std::shared_ptr<std::byte> from_disk_;  ///< Two pieces of state, so that one is read while the other's weights move.
  int turn_ = 0;
  std::vector<MoveId> moves_;
};

/// Muon's direction, in the place of a gradient. In 16 bits it is bf16, since it has no loss scale.
inline Elements direction_in(Elements gradient) {
  return {gradient.data, gradient.dtype == DType::f32 ? DType::f32 : DType::bf16, gradient.count};
}

}  // namespace zt
