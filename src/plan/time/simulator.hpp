#pragma once

// Runs a plan's training programs against clocks alone.

#include <functional>

#include "config/hardware.hpp"
#include "plan/plan.hpp"

namespace zt {

struct StepTime {
  double seconds = 0;
  // These add up to it. Each is the mean over the stages.
  double compute_seconds = 0;
  double transfer_seconds = 0;  ///< That compute does not hide.
  double idle_seconds = 0;      ///< In wait for another stage.
  double tokens_per_second = 0;
  double mfu = 0;
};

/// A stretch of time on the ranks of a stage.
struct Stretch {
  enum class Kind : std::uint8_t { work, transfer, wait };
  Kind kind = Kind::work;
  int stage = 0;
  const Instruction* instruction = nullptr;  ///< For a wait, the one that started the transfer.
  double start_seconds = 0;
  double seconds = 0;
};

StepTime simulate(const Plan& plan, const Config& config, const ModelProfile& model, const Hardware& hardware,
                  const std::function<void(const Stretch&)>& observe = {});

/// The arithmetic that all ranks need for a step, without what recomputation repeats.
double model_flops_per_step(const Plan& plan, const ModelProfile& model);

}  // namespace zt
