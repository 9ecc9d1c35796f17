#pragma once

// metrics.jsonl.

#include <cstdint>
#include <optional>
#include <vector>

#include "report/progress/record_file.hpp"
#include "report/progress/reporter.hpp"

namespace zt {

struct ValidationResult {
  std::int64_t step = 0;
  double loss = 0;
};

/// What the lines that a resumed run keeps say.
struct History {
  std::vector<float> losses;
  std::vector<ValidationResult> validations;
};

/// Each line reaches the system in one write, so a reader or a kill sees at most one torn line, the last.
class MetricsFile {
 public:
  /// Cuts an existing file back to the whole lines of steps up to `resumed_step`.
  MetricsFile(const fs::path& path, std::int64_t resumed_step);

  [[nodiscard]] const History& history() const { return history_; }
  void add(const StepRecord& record);
  /// Replaces the last line if that is the same step's validation.
  void add(const ValidationResult& result);

 private:
  /// Takes in the lines to keep, and returns their size.
  std::int64_t read_history(const fs::path& path, std::int64_t resumed_step);

  History history_;
  std::optional<std::int64_t> trailing_validation_;  ///< Where the last line starts, if it is a validation's.
  RecordFile file_;
};

}  // namespace zt
