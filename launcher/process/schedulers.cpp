#include "launcher/process/schedulers.hpp"

#include <unistd.h>

#include <charconv>
#include <fstream>
#include <initializer_list>
#include <limits>

#include "support/error.hpp"
#include "support/random.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

std::optional<std::string> first_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (auto value = environment_variable(name)) return value;
  }
  return std::nullopt;
}

std::optional<int> first_number(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (auto value = number_variable(name)) return value;
  }
  return std::nullopt;
}

/// A batch script and salloc's shell also get SLURM_PROCID and the job's task count, but are not tasks of srun.
bool is_srun_task() {
  constexpr std::size_t digits_of_special_steps = 10;  // They are numbered from 2^32 downwards.
  if (const auto step = first_variable({"SLURM_STEP_ID", "SLURM_STEPID"})) {
    return step->size() < digits_of_special_steps && !step->starts_with('-');
  }
  return environment_variable("ENVIRONMENT") != "BATCH";
}

std::optional<SchedulerTask> task_from(const char* started_by, std::optional<int> rank, std::optional<int> world_size,
                                       std::optional<int> local_rank, std::optional<int> local_world_size) {
  if (!rank || world_size.value_or(0) < 2) return std::nullopt;
  return SchedulerTask{started_by, *rank, world_size.value_or(0), local_rank.value_or(-1),
                       local_world_size.value_or(0)};
}

}  // namespace

int whole_number(std::string_view where, std::string_view text, int least, int most) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || number < least || number > most) {
    throw InputError("{}: {} is not a whole number from {} to {}", where, shell_word(text), least, most);
  }
  return number;
}

std::optional<int> number_variable(const char* name, int least) {
  const std::optional<std::string> text = environment_variable(name);
  if (!text) return std::nullopt;
  return whole_number(name, *text, least, std::numeric_limits<int>::max());
}

bool in_interactive_shell() {
  if (!environment_variable("SLURM_PTY_PORT")) return false;
  // Jobs that are submitted from such a shell inherit the variable, but their tasks have no terminal.
  const std::optional<int> task = number_variable("SLURM_TASK_PID");
  return !task || (*task != getpid() && std::ifstream("/dev/tty").is_open());
}

JobNames job_names() {
  JobNames names;
  if (const auto own = environment_variable(job_variable)) {
    names.all.push_back("zerotrain " + *own);
  } else if (environment_variable("TORCHELASTIC_RESTART_COUNT")) {
    // The id is often "none", or the same for all of a user's jobs. Each agent has a folder of its own, though.
    const std::string file = environment_variable("TORCHELASTIC_ERROR_FILE").value_or("");
    const std::size_t attempt = file.rfind("/attempt_");
    names.all.push_back(fmt::format("torchrun {} {}", environment_variable("TORCHELASTIC_RUN_ID").value_or(""),
                                    attempt == std::string::npos ? "" : file.substr(0, attempt)));
  }
  names.restarted = names.all;
  if (first_variable({"SLURM_JOB_ID", "SLURM_JOBID", "SLURM_RESTART_COUNT"})) {
    names.all.push_back("slurm " + first_variable({"SLURM_JOB_ID", "SLURM_JOBID"}).value_or(""));
    if (number_variable("SLURM_RESTART_COUNT") > 0) names.restarted = names.all;
  }
  return names;
}

std::optional<SchedulerTask> find_scheduler_task() {
  // Inside a SLURM job, mpirun's processes inherit SLURM's variables from its daemons, so MPI's come first.
  if (environment_variable("OMPI_COMM_WORLD_SIZE")) {
    return task_from("mpirun", number_variable("OMPI_COMM_WORLD_RANK"), number_variable("OMPI_COMM_WORLD_SIZE"),
                     number_variable("OMPI_COMM_WORLD_LOCAL_RANK"), number_variable("OMPI_COMM_WORLD_LOCAL_SIZE"));
  }
  if (environment_variable("MPI_LOCALRANKID")) {
    return task_from("mpirun", number_variable("PMI_RANK"), number_variable("PMI_SIZE"),
                     number_variable("MPI_LOCALRANKID"), number_variable("MPI_LOCALNRANKS"));
  }
  if (!is_srun_task() || in_interactive_shell()) return std::nullopt;
  const std::optional<int> tasks = first_number({"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"});
  const bool one_node = first_number({"SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"}) == 1;
  return task_from("srun", number_variable("SLURM_PROCID"), tasks, number_variable("SLURM_LOCALID"),
                   one_node ? tasks : std::nullopt);
}

std::optional<SlurmJob> find_slurm_job() {
  const auto nodes = first_number({"SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"});
  const auto list = first_variable({"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"});
  if (!nodes && !list) return std::nullopt;
  return SlurmJob{nodes.value_or(1), number_variable("SLURM_NODEID").value_or(0),
                  list ? std::optional(first_host_of(*list)) : std::nullopt};
}

std::optional<int> port_of_job() {
  // Below the ports that the kernel gives to outgoing connections.
  constexpr int first_port = 20000;
  constexpr int ports = 9000;
  std::optional<std::string> id = first_variable({"SLURM_JOB_ID", "SLURM_JOBID"});
  if (id) id->append(".").append(environment_variable("SLURM_STEP_ID").value_or(""));
  if (environment_variable("OMPI_COMM_WORLD_SIZE")) id = first_variable({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"});
  if (!id) return std::nullopt;
  return first_port + static_cast<int>(mix(0, *id) % ports);
}

std::string first_host_of(std::string_view node_list) {
  std::string host;
  while (true) {
    const std::size_t stop = node_list.find_first_of("[,");
    host += node_list.substr(0, stop);
    if (stop == std::string_view::npos || node_list[stop] == ',') return host;
    node_list.remove_prefix(stop + 1);
    host += node_list.substr(0, node_list.find_first_of(",-]"));
    const std::size_t close = node_list.find(']');
    if (close == std::string_view::npos) return host;
    node_list.remove_prefix(close + 1);
  }
}

}  // namespace zt
