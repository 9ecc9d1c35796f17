#pragma once

// Where a job starts: anew, from its own checkpoint, or from another run's.

#include <string>
#include <vector>

#include "checkpoint/run_folder.hpp"
#include "engine/job.hpp"

namespace zt {

struct RunStart {
  RunState state;
  RunDescription description;
  bool with_moments = true;  ///< False where the checkpoint's optimizer was of another type.
  std::vector<std::string> notices;
};

/// Throws an InputError if the job cannot go on from `checkpoint`: its own if it `resumes`, or else checkpoint.from.
void check_start(const Job& job, const Checkpoint& checkpoint, bool resumes);

/// Notices of where the checkpoint's tensors fit the job, and yet are not what it takes them for.
std::vector<std::string> changes_of_meaning(const Job& job, const Checkpoint& checkpoint);

/// Throws an InputError if the job makes a saved run longer than its schedule, and so would train at a rate of 0.
/// The advice starts with `command`.
void check_schedule(const Job& job, const Checkpoint& checkpoint, const std::string& command);

struct Rates {
  std::int64_t schedule_steps = 0;  ///< The step at which the schedule ends.
  std::vector<std::string> notices;
};

/// For a job that goes on from `checkpoint`, or if that is null, starts anew.
Rates decide_rates(const Job& job, const Checkpoint* checkpoint, bool resumes);

/// Throws an InputError if resuming would make the folder's run another run, but for the keys in `allowed_changes`.
RunStart decide_start(const Job& job, const RunFolder& folder, const std::vector<std::string>& allowed_changes,
                      const std::string& command);

}  // namespace zt
