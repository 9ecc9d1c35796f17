#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "config/config.hpp"
#include "graph/profile.hpp"
#include "plan/plan.hpp"
#include "plan/predict.hpp"
#include "plan/time/simulator.hpp"

namespace zt {

/// A verified job, and what is known of it without running it.
struct DryRunFacts {
  const Config& config;
  const ModelProfile& model;
  const Plan& plan;
  Prediction prediction;
  bool cuda = false;
  std::string model_type;
  std::int64_t parameters = 0;
  std::int64_t trainable_parameters = 0;
  std::int64_t steps = 0;
  std::int64_t samples = 0;  ///< In one epoch.
  bool samples_estimated = false;
  std::int64_t validation_samples = 0;
  std::vector<std::string> notices;
  std::string weights_from = "a random start";
  std::int64_t first_step = 1;  ///< That the job would take.
  double first_lr = 0, last_lr = 0;
  std::optional<std::int64_t> device_bytes;                  ///< What --device-memory or --hardware gave.
  std::optional<std::vector<std::string>> changes_that_fit;  ///< If the job exceeds that, and some would do.
  std::optional<Hardware> hardware;
  StepTime time;  ///< On that.
};

/// For people: at most 80 columns wide.
std::string dry_run_text(const DryRunFacts& facts);

/// For programs: one JSON object.
std::string dry_run_json(const DryRunFacts& facts);

}  // namespace zt
