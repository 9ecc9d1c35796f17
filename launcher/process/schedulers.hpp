#pragma once

// What SLURM and MPI launchers say through their variables.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace zt {

/// The whole number in `text`, from `least` to `most`, or an InputError that names `where`.
int whole_number(std::string_view where, std::string_view text, int least, int most);

/// The same for a variable, if it is set.
std::optional<int> number_variable(const char* name, int least = 0);

/// Whether this process was started from the shell of `srun --pty`, whose variables describe that shell.
bool in_interactive_shell();

/// What those who may start this job again call it. The names stay the same over restarts.
struct JobNames {
  std::vector<std::string> all;
  std::vector<std::string> restarted;  ///< Less SLURM's, unless it has requeued: its job may run several commands.
};
JobNames job_names();

/// Our launcher's name for its job, in its ranks' environment.
inline constexpr const char* job_variable = "ZEROTRAIN_JOB";

/// One of several processes that a scheduler started.
struct SchedulerTask {
  std::string started_by;
  int rank = 0;
  int world_size = 0;
  int local_rank = -1;
  int local_world_size = 0;
};
std::optional<SchedulerTask> find_scheduler_task();

struct SlurmJob {
  int nodes = 1;
  int node_rank = 0;
  std::optional<std::string> first_host;
};
std::optional<SlurmJob> find_slurm_job();

/// A port that follows from the job's id, so that all of its processes agree on it without being told.
std::optional<int> port_of_job();

/// "gpu07" for "gpu[07-09,12],login1".
std::string first_host_of(std::string_view node_list);

}  // namespace zt
