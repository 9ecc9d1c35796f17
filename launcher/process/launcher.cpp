// A node's launcher: it meets the other nodes, then starts, watches and restarts its ranks in step with theirs.

#include <algorithm>
#include <random>
#include <thread>

#include "launcher/process/children.hpp"
#include "launcher/process/launch.hpp"
#include "launcher/process/meeting.hpp"
#include "launcher/process/schedulers.hpp"
#include "launcher/process/signals.hpp"
#include "support/clock.hpp"
#include "support/log.hpp"
#include "support/machine.hpp"
#include "support/text.hpp"
#include "support/wording.hpp"

namespace zt {
namespace {

constexpr std::chrono::milliseconds poll_interval{10};
/// After a failure, ranks end by themselves. This is their time to write it to their logs.
constexpr std::chrono::milliseconds grace{300};

/// OpenMP and MKL read these once, as they load. Left alone, each rank would start a thread for every core.
Variables thread_variables(const Launch& launch) {
  const int cores = usable_cores();
  const int threads =
      launch.threads_per_rank > 0 ? launch.threads_per_rank : std::max(cores / launch.ranks_per_node, 1);
  Variables variables{{"OMP_NUM_THREADS", std::to_string(threads)}, {"MKL_NUM_THREADS", std::to_string(threads)}};
  if (std::int64_t{threads} * launch.ranks_per_node > cores) variables["OMP_WAIT_POLICY"] = "PASSIVE";
  std::erase_if(variables, [](const auto& entry) { return environment_variable(entry.first.c_str()).has_value(); });
  return variables;
}

void spawn_ranks(const Launch& launch, const Node& node, const std::string& job, int restarts, Children& children) {
  Variables variables = thread_variables(launch);
  variables[job_variable] = job;
  variables["HF_HUB_OFFLINE"] = "1";  // This process has fetched what could be fetched.
  variables.insert({{"WORLD_SIZE", std::to_string(launch.world_size())},
                    {"LOCAL_WORLD_SIZE", std::to_string(launch.ranks_per_node)},
                    {"GROUP_RANK", std::to_string(node.rank)},
                    {"TORCHELASTIC_USE_AGENT_STORE", "True"},
                    {"TORCHELASTIC_RESTART_COUNT", std::to_string(restarts)},
                    {"MASTER_ADDR", launch.rank.master_address},
                    {"MASTER_PORT", node.store ? std::to_string(node.store->port()) : ""}});
  for (int local_rank = 0; local_rank < launch.ranks_per_node; ++local_rank) {
    const int rank = (node.rank * launch.ranks_per_node) + local_rank;
    variables["RANK"] = std::to_string(rank);
    variables["LOCAL_RANK"] = std::to_string(local_rank);
    children.spawn(rank, launch.words, variables);
  }
}

/// Returns once the ranks have ended, or should have because of a failure on any node.
void watch(Children& children, Lifeline* lifeline, const std::string& attempt) {
  std::optional<Clock::time_point> deadline;
  bool stopping = false;
  while (!interrupted_twice()) {
    const bool running = children.reap();
    const bool failed_elsewhere =
        lifeline != nullptr && (lifeline->announcement() == attempt || lifeline->await_failure(0));
    if (!deadline && (children.account() || failed_elsewhere)) {
      deadline = Clock::now() + grace;
      if (lifeline != nullptr && !failed_elsewhere) lifeline->announce(attempt);
    }
    if (!running || (deadline && Clock::now() > *deadline)) return;
    if (stop_signalled() && !std::exchange(stopping, true)) children.request_stop();
    std::this_thread::sleep_for(poll_interval);
  }
}

/// How a start of the ranks ended, over all nodes.
struct Outcome {
  std::optional<Account> account;
  bool stopped = false;
  bool final = false;  ///< A restart would be unwelcome, or impossible.
};

Outcome agree(Outcome own, Lifeline& lifeline) {
  const Fields fields{own.stopped ? "stopped" : "", own.final ? "final" : "",
                      own.account ? std::to_string(static_cast<int>(own.account->evidence)) : "",
                      own.account ? pack(own.account->failure) : ""};
  Outcome agreed;
  try {
    for (const std::string& packed : lifeline.gather(pack(fields))) {
      const Fields node = unpack(packed);
      agreed.stopped = agreed.stopped || !node.at(0).empty();
      agreed.final = agreed.final || !node.at(1).empty();
      if (node.at(2).empty()) continue;
      const Account account{static_cast<Evidence>(std::stoi(node[2])), unpack_failure(node.at(3))};
      if (!agreed.account || account.evidence < agreed.account->evidence) agreed.account = account;
    }
  } catch (const JobFailed& lost) {
    // A launcher is gone. This node's ranks may know more precisely which rank went first.
    return {own.account.value_or(Account{Evidence::absence, lost.failure}), false, true};
  }
  return agreed;
}

int supervise(const Launch& launch, const Node& node) {
  std::random_device entropy;
  const std::string job = fmt::format("{:08x}{:08x}", entropy(), entropy());
  for (int restarts = 0;; ++restarts) {
    Children children(launch.timeout_seconds);
    set_second_interrupt(SecondInterrupt::is_noted);
    spawn_ranks(launch, node, job, restarts, children);
    watch(children, node.lifeline.get(), std::to_string(restarts));
    children.kill_all();
    set_second_interrupt(SecondInterrupt::exits);
    if (interrupted_twice()) return exit_interrupted;

    Outcome outcome{children.account(), children.stopped(), stop_signalled()};
    if (node.lifeline) outcome = agree(outcome, *node.lifeline);
    if (!outcome.account) return outcome.stopped ? exit_stopped : exit_finished;
    const Failure& failure = outcome.account->failure;
    log_error(failure.message);
    if (outcome.final || failure.status != exit_failed || restarts == launch.max_restarts) return failure.status;
    log_info(
        fmt::format("restarting all ranks from the last checkpoint ({} of {})", restarts + 1, launch.max_restarts));
  }
}

}  // namespace

int run_launcher(const Launch& launch, const std::function<void()>& check) {
  for (const std::string& notice : launch.notices) log_notice(notice);
  raise_descriptor_limit();
  Node node;
  try {
    node = meet_nodes(launch, check);
  } catch (const RunError& error) {
    const auto* const told = dynamic_cast<const JobFailed*>(&error);
    const int own_status = stop_signalled() ? exit_stopped : exit_failed;
    const int status = told != nullptr ? told->failure.status : own_status;
    const std::string_view cause =
        status == exit_stopped ? "stopped before all nodes had met; nothing was started" : error.what();
    if (!cause.empty()) log_error(cause);
    return status;
  }
  const char* const why =
      launch.kind == Launch::Kind::launcher_from_flag ? "--nproc-per-node" : "launch.nproc_per_node";
  const std::string where = launch.nodes == 1 ? ""
                                              : fmt::format(" as node {} of {}, in a world of {}", node.rank,
                                                            launch.nodes, launch.world_size());
  log_info(fmt::format("launching {}{} ({})", counted(launch.ranks_per_node, "rank"), where, why));

  const int status = supervise(launch, node);
  try {
    // Node 0 carries the others' messages, so it stays until they have had them all.
    if (node.lifeline && status != exit_interrupted) node.lifeline->leave();
  } catch (const JobFailed& late) {
    log_detail(late.what());  // The outcome is settled, and printed.
  }
  return status;
}

}  // namespace zt
