#pragma once

// From a config file to a verified plan. A dry-run, a launcher and every rank all take this one path.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/starting_weights.hpp"
#include "config/hardware.hpp"
#include "config/load.hpp"
#include "data/dataset.hpp"
#include "graph/compile.hpp"
#include "graph/model.hpp"
#include "plan/plan.hpp"
#include "plan/predict.hpp"

namespace zt {

struct Job {
  Config config;
  ModelSource source;
  Model model;
  Data data;
  CompiledModel compiled;
  Plan plan;
  std::int64_t last_step = 0;        ///< run.steps, or what run.epochs comes to.
  std::int64_t carried_bytes = 0;    ///< Of the tensors in the model's files that only pass on to its export.
  bool has_weights = false;          ///< A dry-run may do without.
  std::optional<Hardware> hardware;  ///< What --hardware gave.
  std::vector<std::string> notices;

  [[nodiscard]] bool cuda() const { return compiled.options.gpu.has_value(); }
  [[nodiscard]] const ModelProfile& profile() const { return compiled.profile; }
  [[nodiscard]] DataContext data_context(DataMode mode) const {
    return {source.tokenizer, model.vocab_size, model.eos_ids, mode};
  }
};

struct JobRequest {
  ConfigRequest config;
  std::optional<std::string> config_text;  ///< Stands for the file's content, if given.
  int world_size = 0;                      ///< As for load_config.
  std::vector<std::string> allowed_changes;
  /// DataMode::inspect makes it a dry-run, which may plan for GPUs that this machine does not have.
  DataMode data_mode = DataMode::inspect;
  int local_world_size = 0;            ///< 0 for launch.nproc_per_node.
  std::function<void(Config&)> amend;  ///< If given, it changes the config once that is loaded.
  std::optional<Hardware> hardware;    ///< A dry-run is for its device, whatever run.device says.
};

/// Checks config, model and data, and makes and verifies the plan. It reads no weights, and writes nothing but the
/// data cache. Bad input is one InputError with every problem that could be found. Where the layout is open, it
/// compiles and plans nothing.
Job prepare_job(const JobRequest& request);

/// What the job would cost under other settings for its layout. One that cannot be planned is an InputError.
Prediction predict_variant(const Job& job, const Config& variant);

/// How many numbers the model has, and how many of them train.
struct ParameterCount {
  std::int64_t all = 0;
  std::int64_t trainable = 0;
};
ParameterCount count_parameters(const Parameters& parameters);

}  // namespace zt
