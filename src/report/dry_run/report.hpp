#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "config/config.hpp"
#include "graph/profile.hpp"
#include "plan/plan.hpp"
#include "plan/predict.hpp"
#include "report/dry_run/fit.hpp"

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
  std::optional<std::int64_t> device_bytes;  ///< What --device-memory gave.
  std::optional<Fit> fit;                    ///< If the job exceeds that, and some change would do.
};

/// For people: at most 80 columns wide.
std::string dry_run_text(const DryRunFacts& facts);

/// For programs: one JSON object.
std::string dry_run_json(const DryRunFacts& facts);

/// The most that any rank needs of its device, overhead included.
std::int64_t largest_device_need(const Prediction& prediction);

/// The largest collectives_per_step of any rank.
std::int64_t most_collectives(const Prediction& prediction);

/// The largest bytes_sent_per_step of any rank.
std::int64_t most_bytes_sent(const Prediction& prediction);

/// The largest bytes_between_nodes_per_step of any rank.
std::int64_t most_bytes_between_nodes(const Prediction& prediction);

/// The host memory that the fullest machine needs during a save, with `ranks_per_node` ranks on each.
std::int64_t largest_host_need(const Prediction& prediction, int ranks_per_node, bool cuda);

}  // namespace zt
