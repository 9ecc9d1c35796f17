#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "comm/rendezvous/network.hpp"
#include "comm/rendezvous/patience.hpp"
#include "comm/rendezvous/session.hpp"

namespace zt {

/// Set for the ranks that our launcher starts: the descriptor to which a rank writes why the job failed.
inline constexpr const char* report_variable = "ZEROTRAIN_REPORT_FD";

/// How well an account explains a failure, best first.
enum class Evidence : std::uint8_t {
  own_words,    ///< A rank said why it failed.
  exit_status,  ///< A launcher saw how its rank ended.
  absence,      ///< Others missed a rank.
};

struct Account {
  Evidence evidence = Evidence::absence;
  Failure failure;
};

using Variables = std::map<std::string, std::string>;

/// A node's ranks, each a new run of this program. They die with this process, however it ends.
class Children {
 public:
  explicit Children(double timeout_seconds) : timeout_seconds_(timeout_seconds) {}
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;
  ~Children() { kill_all(); }

  /// Call it on the main thread: the kernel ends a child when the thread that started it ends.
  void spawn(int rank, const std::vector<std::string>& words, const Variables& variables);
  /// Takes note of those that have ended, or have been suspended for too long. Returns whether any still runs.
  bool reap();
  void request_stop() const;
  /// Ends the rest, which leaves no account.
  void kill_all();

  /// The best account of a failure among those that have ended.
  [[nodiscard]] const std::optional<Account>& account() const { return account_; }
  /// Whether one has ended with exit_stopped.
  [[nodiscard]] bool stopped() const { return stopped_; }

 private:
  struct Child {
    int rank = 0;
    pid_t pid = 0;
    Descriptor report;
    std::optional<double> suspended_at;
  };

  void note_end(const Child& child, int wait_status);
  void note_stall(const Child& child);

  double timeout_seconds_;
  AwakeClock clock_;
  std::vector<Child> running_;
  std::optional<Account> account_;
  bool stopped_ = false;
};

}  // namespace zt
