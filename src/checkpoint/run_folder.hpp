#pragma once

// A job's hold on its output_dir.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.hpp"
#include "config/config.hpp"

namespace zt {

/// Throws an InputError if a job could not use output_dir: it holds someone else's files, or a trained model whose
/// checkpoints are gone, or --fresh would move the job's own input. It changes nothing, so it suits a dry-run.
void check_output_dir(const Config& config, bool fresh);

/// Whether a job of one of these names has trained the run in `folder`.
bool was_begun_by(const fs::path& folder, const std::vector<std::string>& job_names);

/// All ranks make one together, and call `begin` together. Each InputError is thrown on every rank alike.
class RunFolder {
 public:
  /// Calls check_output_dir, takes the lock on rank 0, checks that all ranks see one folder, and finds and verifies
  /// the checkpoint to start from. It moves and overwrites nothing, so the caller may still refuse the run.
  RunFolder(const Config& config, bool fresh, Peers peers);

  /// The newest whole checkpoint in output_dir, or else checkpoint.from, or else nothing.
  [[nodiscard]] const std::optional<Checkpoint>& start() const { return start_; }
  /// Whether `start` is output_dir's own.
  [[nodiscard]] bool resumes() const { return resumes_; }
  /// A name for this job that all of its ranks share, and no other job does.
  [[nodiscard]] const std::string& attempt() const { return attempt_; }

  /// Readies the folder for training: carries out --fresh, sets damaged checkpoints aside, clears what a killed job
  /// left, writes config.toml, keeps a copy of the tokenizer's files, and makes logs/. Open logs only after this.
  void begin(const RunDescription& run, const std::vector<std::string>& job_names = {});

 private:
  void tidy(const RunDescription& run) const;

  fs::path folder_;
  bool fresh_;
  Peers peers_;
  std::optional<File> lock_;  ///< The system releases it however the process ends.
  std::string attempt_;
  std::optional<Checkpoint> start_;
  bool resumes_ = false;
};

}  // namespace zt
