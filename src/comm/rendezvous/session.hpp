#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "comm/communicator.hpp"

namespace zt {

/// Where a process stands in its job, and how it finds the others.
struct RankEnvironment {
  int rank = 0;
  int world_size = 1;
  int local_rank = -1;       ///< -1 if unknown; the Session then counts the ranks of this host.
  int local_world_size = 0;  ///< 0 if unknown, likewise.
  int ranks_on_machine = 1;  ///< Those that share this machine's cores, over all launchers. The Session counts them.
  std::string master_address = "127.0.0.1";
  int master_port = 0;
  bool store_exists = false;  ///< A launcher or torchrun's agent serves the store; otherwise rank 0 does.
  int restart_count = 0;      ///< Above 0, the job was started before.
};

/// What a rank is doing. Only `connecting`, `training` and `validating` must advance within the timeout; while any
/// rank is in another phase, the others wait for as long as its process lives.
enum class RankPhase : std::uint8_t { starting, loading, connecting, training, validating, saving, finishing };

/// The first cause of a job's end. All ranks get the same one, unless the network between them is cut.
struct Failure {
  int status = 1;       ///< The exit status.
  int rank = 0;         ///< The rank to blame.
  bool silent = false;  ///< That rank died or stalled without giving a reason.
  std::string message;
};

struct SessionOptions {
  double timeout_seconds = 600;
  std::function<bool()> stop_requested;
  /// Called once, on the watchdog's thread, and expected to end the process.
  std::function<void(const Failure&)> on_failure;
  std::optional<double> meeting_seconds;  ///< How long to wait for the others to arrive, if not the timeout.
};

/// Names and values that all ranks must agree on.
using Facts = std::vector<std::pair<std::string, std::string>>;

/// One rank's membership in a job. A watchdog thread ends every rank when one dies, stalls or reports a failure.
/// A world of one opens no socket.
///
/// All ranks make the same calls to the functions from `compare` to `connect`, in one order,
/// from one thread at a time. These wait for a slow peer as long as it lives. The other calls suit any thread.
class Session {
 public:
  /// Returns once all ranks have met.
  Session(RankEnvironment environment, SessionOptions options);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  [[nodiscard]] const RankEnvironment& environment() const;
  [[nodiscard]] int rank() const { return environment().rank; }
  [[nodiscard]] int world_size() const { return environment().world_size; }

  /// Throws, on every rank, an InputError that names the first fact, and its line, in which a rank differs from rank 0.
  void compare(const Facts& facts);
  /// Rank 0's `text`, on every rank.
  std::string broadcast(std::string_view text);
  /// Every rank's `text`, by rank.
  std::vector<std::string> gather_all(std::string_view text);
  void barrier();

  /// Creates and exercises all teams: over NCCL if a CUDA device is given. The result must not outlive the Session.
  std::unique_ptr<Communicator> connect(const Teams& teams, std::optional<int> cuda_device = std::nullopt);

  /// Tells the watchdog that this rank advances, and where it is. It costs a few stores: call it for each instruction.
  void set_activity(RankPhase phase, std::int64_t step = 0, std::int64_t instruction = 0);
  /// Whether this process got a stop signal. The ranks must still agree on the step.
  [[nodiscard]] bool stop_requested() const;

  /// Ends the job with `error` as its cause, unless another came first: an InputError with status 2, else 1.
  /// Call it from a handler inside the life of the buffers that transfers may still touch. It throws only if
  /// `on_failure` returns.
  [[noreturn]] void fail(const std::exception& error);
  /// Waits until all ranks have finished. A rank that ends without this counts as dead.
  void finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace zt
