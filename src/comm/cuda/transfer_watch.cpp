#include "comm/cuda/transfer_watch.hpp"

#include <fmt/ranges.h>

#include <array>
#include <chrono>
#include <set>

namespace zt {
namespace {

using Kind = NcclCall::Kind;

constexpr std::chrono::milliseconds interval{20};

bool is_between_two(const NcclCall& call) { return call.kind == Kind::send || call.kind == Kind::receive; }

std::string ranks_text(std::span<const int> ranks) {
  if (ranks.size() <= 4) return fmt::format("ranks {}", fmt::join(ranks, ", "));
  return fmt::format("ranks {}, {}, ..., {}", ranks[0], ranks[1], ranks.back());
}

std::string describe(const QueuedTransfer& transfer) {
  // The parts of an uneven gather are broadcasts, and those of an uneven reduce-scatter reductions.
  constexpr std::array names{"a copy",        "an all-reduce",    "a reduce-scatter",
                             "an all-gather", "a reduce-scatter", "an all-gather"};
  std::set<std::string> pairs;
  for (const NcclCall& call : transfer.calls) {
    if (!is_between_two(call)) {
      return fmt::format("{} among {}", names.at(static_cast<std::size_t>(call.kind)), ranks_text(transfer.members));
    }
    pairs.insert(fmt::format("{} rank {}", call.kind == Kind::send ? "a send to" : "a receive from",
                             transfer.members[call.peer]));
  }
  return fmt::format("{}", fmt::join(pairs, " and "));
}

}  // namespace

TransferWatch::TransferWatch(int rank, Pulse& pulse)
    : rank_(rank), pulse_(pulse), thread_([this](const std::stop_token& stop) { watch(stop); }) {}

void TransferWatch::add(QueuedTransfer transfer) {
  const std::scoped_lock lock(mutex_);
  queue_.push_back(std::move(transfer));
}

const QueuedTransfer* TransferWatch::oldest() {
  const std::scoped_lock lock(mutex_);
  return queue_.empty() ? nullptr : &queue_.front();
}

std::vector<std::string> TransferWatch::lanes_of(const QueuedTransfer& transfer) const {
  if (!is_between_two(transfer.calls.front())) return {ranks_text(transfer.members)};
  std::vector<std::string> lanes;
  for (const NcclCall& call : transfer.calls) {
    const int peer = transfer.members[call.peer];
    lanes.push_back(call.kind == Kind::send ? fmt::format("{}>{}", rank_, peer) : fmt::format("{}>{}", peer, rank_));
  }
  return lanes;
}

void TransferWatch::catch_up() {
  progress_.state.clear();
  while (const QueuedTransfer* transfer = oldest()) {
    if (!waiting_ && transfer->ready()) {
      waiting_.emplace(pulse_);
      progress_.lanes = lanes_of(*transfer);
      for (const std::string& lane : progress_.lanes) ++progress_.begun[lane];
    }
    if (!waiting_ || !transfer->finished()) {
      progress_.state =
          (waiting_ ? "its GPU waits in " : "its GPU has not finished the work before ") + describe(*transfer);
      break;
    }
    waiting_.reset();
    progress_.lanes.clear();
    // Its events are destroyed outside the lock, which the host must always get.
    QueuedTransfer done;
    const std::scoped_lock lock(mutex_);
    done = std::move(queue_.front());
    queue_.pop_front();
  }
  const std::scoped_lock lock(pulse_.mutex);
  pulse_.transfers = progress_;
}

void TransferWatch::watch(const std::stop_token& stop) {
  try {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(interval)) catch_up();
  } catch (const std::exception&) {
    // The device has failed, and waits for nobody. The host hears why at its next call.
    waiting_.reset();
  }
}

}  // namespace zt
