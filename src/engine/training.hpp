#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "comm/rendezvous/session.hpp"
#include "engine/job.hpp"

namespace zt {

struct TrainingOptions {
  bool fresh = false;
  std::vector<std::string> allowed_changes;
  std::filesystem::path trace;  ///< Empty for none.
  std::string command;          ///< As it was typed, for advice.
  /// What those who may start this job again call it, and the names under which they may have.
  std::vector<std::string> job_names, restarted_as;
  /// Gets what a GPU has free once it is connected, and throws if that is too little.
  std::function<void(std::int64_t)> check_free_memory;
};

/// Runs one rank of a job, from wherever its output_dir stands to its last step or a stop request.
/// Returns the exit status.
int train(const Job& job, Session& session, const TrainingOptions& options);

}  // namespace zt
