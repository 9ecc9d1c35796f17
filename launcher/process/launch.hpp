#pragma once

// How a training command becomes ranks:
//
//   Launch launch = decide_launch(arguments);
//   ... read the config ...
//   apply_config(launch, config);
//   if (!launch.spawns_ranks()) return run_rank(launch, train);
//   return run_launcher(launch, check);

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "comm/rendezvous/session.hpp"
#include "launcher/process/launch_flags.hpp"

namespace zt {

struct Config;

struct Launch {
  enum class Kind : std::uint8_t {
    rank_from_variables,  ///< RANK and WORLD_SIZE are set.
    launcher_from_flag,   ///< --nproc-per-node is given.
    rank_from_scheduler,  ///< One of several tasks of srun or mpirun.
    launcher_from_file,   ///< launch.nproc_per_node decides.
  };

  Kind kind = Kind::launcher_from_file;
  std::string started_by;  ///< For a rank: "zerotrain", "torchrun", "srun", "mpirun", or empty if unknown.
  RankEnvironment rank;    ///< For a launcher, only the master and the restart count apply.

  int nodes = 1;
  int node_rank = 0;       ///< -1 where node ranks are given out on arrival.
  int ranks_per_node = 0;  ///< 0 until apply_config, if it is up to the file.
  int max_restarts = 0;
  std::string job_id;

  double timeout_seconds = 600;
  std::optional<double> meeting_seconds;  ///< In place of the timeout, while the others have yet to arrive.
  int threads_per_rank = 0;
  std::vector<std::string> notices;  ///< About flags without effect; run_launcher and run_rank print them.
  std::vector<std::string> words;    ///< The command line, which ranks get too.

  [[nodiscard]] bool is_rank() const { return kind == Kind::rank_from_variables || kind == Kind::rank_from_scheduler; }
  /// 0 until apply_config, if it is up to the file.
  [[nodiscard]] int world_size() const { return is_rank() ? rank.world_size : nodes * ranks_per_node; }
  /// False for a rank, and where the file asks for one rank that is never restarted: this process is then that rank.
  [[nodiscard]] bool spawns_ranks() const {
    return !is_rank() && (kind == Kind::launcher_from_flag || world_size() > 1 || max_restarts > 0);
  }
};

/// Reads the launch flags and the environment; a conflict is an InputError. With --dry-run, only the flags
/// count, and the variables that stand for them.
Launch decide_launch(const Arguments& arguments);

/// Takes launch.nproc_per_node, unless a flag or the environment decided, the timeout and the thread count.
void apply_config(Launch& launch, const Config& config);

/// Meets the other nodes while it runs `check`, whose InputError ends them all. Then it starts, watches and restarts
/// this node's ranks, each a new run of this program. Prints a failure's first cause once, and returns the exit status.
int run_launcher(const Launch& launch, const std::function<void()>& check);

/// Meets the other ranks and returns `body`'s status once all have finished. An exception of any rank, a death or a
/// stall instead ends this process, with one message for the job. Slow checks belong in `body`, where no peer times
/// out.
int run_rank(const Launch& launch, const std::function<int(Session&)>& body);

/// For a launcher or a rank that cannot start: tells those who would wait for it, and returns the exit status.
int refuse_to_start(Launch launch, const InputError& error);

}  // namespace zt
