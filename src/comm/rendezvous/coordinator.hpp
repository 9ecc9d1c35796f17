#pragma once

// The centre of a Lifeline's star. A message is a list of fields, of which the first is its kind:
//
//   to the coordinator                                          from the coordinator
//   hello TOKEN INDEX SIZE NAME                         welcome
//   beat PHASE STEP INSTRUCTION ADVANCES WAITS PROGRESS beat
//   gather TEXT                                         gathered TEXT...   once all have sent theirs
//   announce TEXT                                       announce TEXT
//   fail FAILURE                                        fail FAILURE       the first, and the last message
//   leave                                               end                once all have left

#include <string>

#include "comm/rendezvous/network.hpp"
#include "comm/rendezvous/patience.hpp"
#include "comm/rendezvous/session.hpp"

namespace zt {

/// The intervals that follow from launch.timeout_seconds.
struct Timing {
  double timeout_seconds = 0;

  /// A little short of the timeout, so that the job has ended by then.
  [[nodiscard]] double limit_seconds() const { return timeout_seconds - std::min(timeout_seconds / 5, 2.0); }
  [[nodiscard]] double beat_seconds() const { return std::clamp(timeout_seconds / 25, 0.01, 0.5); }
  [[nodiscard]] int beat_milliseconds() const { return static_cast<int>(beat_seconds() * 1000); }
};

/// What a member says that it is doing.
struct Activity {
  RankPhase phase = RankPhase::starting;
  std::int64_t step = 0;
  std::int64_t instruction = 0;

  /// Whether it must advance within the timeout.
  [[nodiscard]] bool timed() const {
    return phase == RankPhase::connecting || phase == RankPhase::training || phase == RankPhase::validating;
  }
};

struct CoordinatorOptions {
  std::string token;  ///< Tells this start of the job from an earlier one. It is no secret.
  int size = 0;
  std::string noun;  ///< "rank" or "node".
  Timing timing;
};

/// Serves the members until all have left, or until it has told them of a failure.
void run_coordinator(const Descriptor& listener, const CoordinatorOptions& options, const Patience& patience);

/// The failures that both the coordinator and a member can see of the other.
std::string describe_death(const std::string& name, const Activity& activity);
std::string describe_silence(const std::string& name, const Activity& activity, const Timing& timing);
std::string describe_hang(const std::string& name, const Activity& activity, bool all_wait, const Timing& timing);

}  // namespace zt
