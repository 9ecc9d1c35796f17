#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "comm/rendezvous/session.hpp"

namespace zt {

/// How far a GPU has come with its transfers. A lane is a group's collectives, or one rank's sends to another.
struct TransferProgress {
  std::string state;                          ///< In words; empty while none is queued.
  std::vector<std::string> lanes;             ///< Of the transfer that it is in.
  std::map<std::string, std::int64_t> begun;  ///< By lane.
};

/// What a rank's own threads tell its heartbeat.
struct Pulse {
  std::atomic<RankPhase> phase = RankPhase::starting;
  std::atomic<std::int64_t> step = 0;
  std::atomic<std::int64_t> instruction = 0;
  std::atomic<std::int64_t> advances = 0;
  std::atomic<int> waits = 0;
  mutable std::mutex mutex;
  TransferProgress transfers;  ///< Under the mutex.
};

/// While one lives, the rank waits for its peers, so a stall is not its fault.
class Waiting {
 public:
  explicit Waiting(Pulse& pulse) : pulse_(&pulse) { ++pulse_->waits; }
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;
  ~Waiting() {
    ++pulse_->advances;
    --pulse_->waits;
  }

 private:
  Pulse* pulse_;
};

}  // namespace zt
