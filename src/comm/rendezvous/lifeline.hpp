#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "comm/rendezvous/channel.hpp"
#include "comm/rendezvous/coordinator.hpp"
#include "comm/rendezvous/pulse.hpp"
#include "comm/rendezvous/store.hpp"
#include "support/error.hpp"

namespace zt {

/// Thrown by a wait that the job's failure has ended.
class JobFailed : public RunError {
 public:
  explicit JobFailed(Failure cause) : RunError("{}", cause.message), failure(std::move(cause)) {}

  Failure failure;
};

struct LifelineOptions {
  int index = 0;
  int size = 1;
  std::string noun;       ///< "rank" or "node".
  std::string name;       ///< "rank 3 on gpu-7".
  bool one_host = false;  ///< The coordinator listens on loopback alone.
  double timeout_seconds = 0;
  std::function<void(const Failure&)> on_failure;  ///< Called once, on the lifeline's thread.
};

/// A socket from each rank of a job, or each of its launchers, to a coordinator in the first. A store cannot tell a
/// dead process from a slow one; a socket of its own closes when it dies, and heartbeats on it show when it stalls.
class Lifeline {
 public:
  /// Finds the coordinator through the store. The first `gather` then waits for all members to arrive.
  Lifeline(const Store& store, LifelineOptions options, Patience& patience);
  Lifeline(const Lifeline&) = delete;
  Lifeline& operator=(const Lifeline&) = delete;
  /// Without `leave`, the others take this member for dead.
  ~Lifeline();

  /// Differs between any two starts of a job.
  [[nodiscard]] const std::string& token() const { return token_; }
  [[nodiscard]] Pulse& pulse() { return pulse_; }

  /// Every member's text, by index.
  Fields gather(std::string_view text);
  /// Sets `announcement` for all members, without waiting for them.
  void announce(const std::string& text);
  [[nodiscard]] std::string announcement();
  /// Offers a cause for the job's end; the first that reaches the coordinator wins.
  void report(const Failure& failure);
  /// The cause of the job's end, if there is one within so many seconds.
  std::optional<Failure> await_failure(double seconds);
  /// Returns once all members have called it.
  void leave();

 private:
  void start_coordinator(const Store& store, Patience& patience);
  bool try_join(const Store& store, Patience& patience);
  void send(const Fields& message);
  void watch();
  std::optional<Failure> take_messages();
  void await(const std::function<bool()>& done);

  LifelineOptions options_;
  Timing timing_;
  std::string token_;
  std::string coordinator_name_;
  Pulse pulse_;
  Descriptor wake_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<Channel> channel_;
  std::optional<Fields> gathered_;
  std::string announcement_;
  std::optional<Failure> failure_;
  bool ended_ = false;

  std::thread coordinator_;
  std::thread watchdog_;
};

}  // namespace zt
