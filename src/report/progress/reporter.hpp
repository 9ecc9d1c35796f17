#pragma once

// What rank 0 tells the user while it trains: metrics.jsonl, TensorBoard events, and progress on stderr.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

namespace zt {

/// One line of metrics.jsonl. Optional fields are left out when absent.
struct StepRecord {
  std::int64_t step = 0;
  double loss = 0;       ///< Written as null if it is not finite.
  double grad_norm = 0;  ///< The same, and null in a skipped step.
  double lr = 0;
  std::int64_t tokens = 0;
  double step_seconds = 0;
  double tokens_per_second = 0;
  std::int64_t peak_tensor_bytes = 0;
  std::int64_t peak_rss_bytes = 0;
  bool skipped = false;
  bool without_labels = false;  ///< Why it was skipped, if not for an overflow.
  std::optional<double> loss_scale;
  std::optional<double> mfu;  ///< A share of 1.
  std::optional<std::int64_t> allocations;
  std::optional<double> balance_loss, busiest_expert;    ///< Of a model with routed experts.
  std::optional<std::int64_t> real_tokens;               ///< Without the padding.
  std::optional<double> reward_margin, reward_accuracy;  ///< Under DPO.
};

struct ReporterOptions {
  std::filesystem::path output_dir;
  std::int64_t resumed_step = 0;  ///< What was logged for later steps is dropped.
  std::int64_t last_step = 0;
  std::string hardware;  ///< If it is known: its name, and what the simulator says of a step on it.
  double predicted_step_seconds = 0;
};

enum class Ending : std::uint8_t { finished, stopped };

/// Report a step, and its validation, before saving it: a resumed run logs only later steps.
class Reporter {
 public:
  explicit Reporter(const ReporterOptions& options);
  Reporter(const Reporter&) = delete;
  Reporter& operator=(const Reporter&) = delete;
  ~Reporter();

  void step(const StepRecord& record);
  /// Replaces an earlier result for the same step.
  void validation(std::int64_t step, double loss);
  /// Whether metrics.jsonl has a validation loss for the latest step, from this job or an earlier one.
  [[nodiscard]] bool validated(std::int64_t step) const;
  /// Prints the closing summary, with the paths and the next command. Call it after the last save and the export.
  /// `kept_best` is the step of the model in best/.
  void finish(Ending ending, std::optional<std::int64_t> kept_best = std::nullopt);

 private:
  struct Outputs;
  std::unique_ptr<Outputs> outputs_;
};

}  // namespace zt
