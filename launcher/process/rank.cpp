// One rank's process: how it starts, and how it tells whoever started it why it ends.

#include <unistd.h>

#include <chrono>
#include <thread>

#include "comm/rendezvous/channel.hpp"
#include "launcher/process/children.hpp"
#include "launcher/process/launch.hpp"
#include "launcher/process/schedulers.hpp"
#include "launcher/process/signals.hpp"
#include "support/error.hpp"
#include "support/files.hpp"
#include "support/json.hpp"
#include "support/log.hpp"
#include "support/printable.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

/// torchrun shows the file with the earliest time as the root cause.
void write_error_file(const std::string& path, const Failure& failure, int rank) {
  const auto now =
      std::chrono::duration_cast<std::chrono::seconds>(std::chrono::system_clock::now().time_since_epoch());
  try {
    write_atomically(
        path, fmt::format(R"({{"message": {{"message": {0}, "extraInfo": )"
                          R"({{"py_callstack": {0}, "timestamp": "{1}"}}}}}})",
                          json_string(printable(failure.message)), now.count() + (failure.rank == rank ? 0 : 1)));
  } catch (const std::exception& error) {
    log_error(error.what());
  }
}

/// Where ranks share a console, the first one that is still there speaks for all.
bool speaks_for_all(const Launch& launch, const Failure& failure) {
  if (launch.started_by.empty()) return true;
  // Each torchrun agent has a console of its own; srun and mpirun have one for the job.
  const int position = launch.started_by == "torchrun" ? launch.rank.local_rank : launch.rank.rank;
  const bool first_is_gone = failure.silent && failure.rank == launch.rank.rank - position;
  return position <= 0 || (first_is_gone && position == 1);
}

/// Other threads may be stuck in a transfer, so nothing is unwound.
[[noreturn]] void end_process(const Launch& launch, const Failure& failure, bool all_know) {
  const std::optional<int> report = number_variable(report_variable);
  const std::string packed = pack(failure);
  const bool handed_over = report && write(*report, packed.data(), packed.size()) == std::ssize(packed);
  if (!handed_over && (!all_know || speaks_for_all(launch, failure))) {
    log_error(failure.message);
  } else {
    log_detail(failure.message);
  }
  if (const auto path = environment_variable("TORCHELASTIC_ERROR_FILE"); path && !handed_over) {
    write_error_file(*path, failure, launch.rank.rank);
  }
  _exit(failure.status);
}

/// A torchrun or mpirun that is killed leaves its ranks running. The kernel's own signal for that would come too soon,
/// when the thread that started this process ends.
void end_with_parent(const Launch& launch) {
  std::thread([launch, parent = getppid()] {
    while (getppid() == parent) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    const std::string message = fmt::format("rank {} on {} failed: the {} that started it is gone", launch.rank.rank,
                                            host_name(), launch.started_by);
    end_process(launch, {exit_failed, launch.rank.rank, false, message}, false);
  }).detach();
}

void say_how_launched(const Launch& launch) {
  if (launch.rank.rank != 0 || launch.started_by == "zerotrain") return;
  for (const std::string& notice : launch.notices) log_notice(notice);
  if (!launch.is_rank()) {
    log_info("launching 1 rank, in this process (launch.nproc_per_node)");
    return;
  }
  const std::string source =
      launch.kind == Launch::Kind::rank_from_scheduler ? "one task" : "RANK and WORLD_SIZE are set";
  log_info(fmt::format("running as rank 0 of {} ({}{})", launch.rank.world_size, source,
                       launch.started_by.empty() ? "" : ", under " + launch.started_by));
}

SessionOptions session_options(const Launch& launch) {
  return {launch.timeout_seconds, stop_signalled, [&](const Failure& failure) { end_process(launch, failure, true); },
          launch.meeting_seconds};
}

}  // namespace

int refuse_to_start(Launch launch, const InputError& error) {
  launch.notices.clear();
  if (!launch.is_rank()) return run_launcher(launch, [&] { throw error; });
  launch.meeting_seconds = 0;  // Only those that are starting too are waited for.
  const Failure own{exit_bad_input, launch.rank.rank, false, error.what()};
  SessionOptions options = session_options(launch);
  options.on_failure = [&](const Failure& first) {
    const bool all_know = first.status == exit_bad_input;
    end_process(launch, all_know ? first : own, all_know);
  };
  std::optional<Session> session;
  try {
    session.emplace(launch.rank, options);
  } catch (const std::exception&) {
    end_process(launch, own, false);
  }
  session->fail(error);
}

int run_rank(const Launch& launch, const std::function<int(Session&)>& body) {
  say_how_launched(launch);
  raise_descriptor_limit();
  if (launch.started_by == "torchrun" || launch.started_by == "mpirun") end_with_parent(launch);
  std::optional<Session> session;
  try {
    session.emplace(launch.rank, session_options(launch));
  } catch (const InputError& error) {
    end_process(launch, {exit_bad_input, launch.rank.rank, false, error.what()}, false);
  } catch (const std::exception& error) {
    const std::string message = fmt::format("rank {} on {} failed: {}", launch.rank.rank, host_name(), error.what());
    end_process(launch, {stop_signalled() ? exit_stopped : exit_failed, launch.rank.rank, true, message}, false);
  }
  try {
    const int status = body(*session);
    session->finish();
    return status;
  } catch (const std::exception& error) {
    session->fail(error);
  }
}

}  // namespace zt
