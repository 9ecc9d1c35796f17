#pragma once

// The host queues a GPU's transfers far ahead and never waits for one, so only the device knows what it waits for.

#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "comm/cuda/nccl_calls.hpp"
#include "comm/rendezvous/pulse.hpp"

namespace zt {

struct QueuedTransfer {
  NcclCalls calls;
  std::span<const int> members;  ///< Of its team, as ranks of the world.
  std::function<bool()> ready;   ///< Whether the compute before it is done.
  std::function<bool()> finished;
};

/// Follows a rank's transfers, which run one at a time, and tells its pulse. It asks the device on a thread of its
/// own, since a driver that hangs must not stop the heartbeat.
class TransferWatch {
 public:
  TransferWatch(int rank, Pulse& pulse);

  void add(QueuedTransfer transfer);

 private:
  void watch(const std::stop_token& stop);
  void catch_up();
  [[nodiscard]] const QueuedTransfer* oldest();
  [[nodiscard]] std::vector<std::string> lanes_of(const QueuedTransfer& transfer) const;

  int rank_;
  Pulse& pulse_;
  std::mutex mutex_;
  std::deque<QueuedTransfer> queue_;
  TransferProgress progress_;
  std::optional<Waiting> waiting_;  ///< While the device is in the oldest transfer.
  std::jthread thread_;
};

}  // namespace zt
