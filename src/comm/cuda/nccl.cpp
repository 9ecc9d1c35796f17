// NCCL can deadlock if kernels of two communicators are in flight at once and ranks schedule them differently. c10d
// gives each group a stream of its own, so we chain them: every transfer starts behind, and is awaited by, one stream
// of ours. A rank's transfers thus run one at a time in the order issued, which is what the plan's verifier assumes.

#include "comm/cuda/nccl.hpp"

#include <ATen/cuda/CUDAEvent.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/ones.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <exception>
#include <map>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "comm/cuda/nccl_calls.hpp"
#include "comm/cuda/transfer_watch.hpp"
#include "comm/scalar_type.hpp"
#include "support/error.hpp"

namespace zt {
namespace {

using Group = c10::intrusive_ptr<c10d::Backend>;
using Work = c10::intrusive_ptr<c10d::Work>;
using Event = std::shared_ptr<at::cuda::CUDAEvent>;

Event event_on(const c10::cuda::CUDAStream& stream) {
  auto event = std::make_shared<at::cuda::CUDAEvent>();
  event->record(stream);
  return event;
}

/// For any thread. One that had not chosen its GPU would make a context on the first.
bool has_happened(const Event& event) {
  c10::cuda::set_device(event->device_index());
  return event->query();
}

Group make_group(const c10::intrusive_ptr<c10d::Store>& store, std::size_t team, const std::vector<int>& members,
                 const NcclOptions& options) {
  // A high priority lets a transfer's few blocks in between the blocks of a long product.
  auto settings = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  settings->timeout = options.timeout;
  // The teams of one kind are disjoint, so the first member tells them apart.
  settings->group_name = fmt::format("nccl/{}/{}", team, members.front());
  settings->global_ranks_in_group.assign(members.begin(), members.end());
  const auto member = static_cast<int>(std::ranges::find(members, options.rank) - members.begin());
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(
      c10::make_intrusive<c10d::PrefixStore>(settings->group_name, store), member, static_cast<int>(members.size()),
      settings);
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(const c10::intrusive_ptr<c10d::Store>& store, const Teams& teams, const NcclOptions& options)
      : store_(store),
        teams_(teams),
        options_(options),
        device_(at::kCUDA, static_cast<c10::DeviceIndex>(options.device)),
        compute_(c10::cuda::getCurrentCUDAStream(device_.index())),
        transfers_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device_.index())),
        watch_(options.rank, options.pulse) {
    const Waiting for_the_others(options.pulse);
    // A team of one has nobody to wait for and can connect on its first transfer, so one GPU trains without NCCL.
    for (std::size_t team = 0; team < teams.size(); ++team) {
      if (teams[team].size() > 1) count_members(static_cast<Team>(team));
    }
    if (teams.at(static_cast<std::size_t>(Team::pipeline)).size() > 1) greet_neighbours(Team::pipeline);
  }

  ~NcclCommunicator() override {
    // After an error, a peer may never join the transfers that a clean shutdown would wait for.
    const bool failing = std::uncaught_exceptions() > 0 || !finished_.empty();
    for (const auto& [team, group] : groups_) {
      try {
        failing ? group->abort() : group->shutdown();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the results are complete, or lost already.
      }
    }
  }

  Ticket all_reduce(Team team, Elements whole) override { return start(team, all_reduce_calls(whole)); }

  Ticket reduce_scatter(Team team, Elements whole, Elements part, std::span<const std::int64_t> bounds) override {
    return start(team, reduce_scatter_calls(group_of(team).getRank(), whole, part, bounds));
  }

  Ticket all_gather(Team team, Elements part, Elements whole, std::span<const std::int64_t> bounds) override {
    return start(team, all_gather_calls(group_of(team).getRank(), part, whole, bounds));
  }

  Ticket exchange(Team team, std::span<const Parcel> sends, std::span<const Parcel> receives) override {
    return start(team, exchange_calls(sends, receives));
  }

  void wait(Ticket ticket) override {
    const auto entry = finished_.extract(ticket);
    expect(!entry.empty(), "a transfer is awaited once");
    entry.mapped()->block(compute_);
  }

 private:
  c10d::Backend& group_of(Team team) {
    const std::vector<int>& members = teams_.at(static_cast<std::size_t>(team));
    expect(!members.empty(), "a rank communicates only in its own teams");
    // A group takes GPU memory, so teams with the same members share one.
    const auto first_alike = static_cast<std::size_t>(std::ranges::find(teams_, members) - teams_.begin());
    if (!groups_.contains(first_alike)) groups_[first_alike] = make_group(store_, first_alike, members, options_);
    return *groups_[first_alike];
  }

  /// The allocator does not know these tensors, and need not: their memory stays until the transfer is awaited.
  [[nodiscard]] at::Tensor view_of(Elements elements) const {
    if (elements.count == 0) return {};
    return at::for_blob(elements.data, {elements.count})
        .options(at::TensorOptions(device_).dtype(aten::scalar_type(elements.dtype)))
        .target_device(device_)
        .make_tensor();
  }

  /// Returns no work for a copy, and none that may be awaited inside a group.
  Work issue(c10d::Backend& group, const NcclCall& call) const {
    std::vector<at::Tensor> from{view_of(call.from)};
    std::vector<at::Tensor> into{view_of(call.into)};
    switch (call.kind) {
      case NcclCall::Kind::all_reduce:
        return group.allreduce(into);
      case NcclCall::Kind::reduce_scatter:
        return group._reduce_scatter_base(into[0], from[0]);
      case NcclCall::Kind::all_gather:
        return group._allgather_base(into[0], from[0]);
      case NcclCall::Kind::reduce:
        return group.reduce(into, {.rootRank = call.peer});
      case NcclCall::Kind::broadcast:
        return group.broadcast(into, {.rootRank = call.peer});
      case NcclCall::Kind::send:
        return group.send(from, call.peer, /*tag=*/0);
      case NcclCall::Kind::receive:
        return group.recv(into, call.peer, /*tag=*/0);
      case NcclCall::Kind::copy:
        into[0].copy_(from[0]);
    }
    return {};
  }

  Work issue_together(c10d::Backend& group, std::span<const NcclCall> calls) const {
    const NcclCall::Kind kind = calls.front().kind;
    // Even a lone send is grouped: otherwise c10d makes a new communicator for the pair, in the middle of a step.
    if (calls.size() == 1 && kind != NcclCall::Kind::send && kind != NcclCall::Kind::receive) {
      return issue(group, calls.front());
    }
    group.startCoalescing();
    for (const NcclCall& call : calls) issue(group, call);
    return group.endCoalescing();
  }

  Ticket start(Team team, std::span<const NcclCall> calls) {
    c10d::Backend& group = group_of(team);
    const Event ready = event_on(compute_);
    ready->block(transfers_);
    const c10::cuda::CUDAStreamGuard on_transfers(transfers_);
    for (; !calls.empty() && calls.front().kind == NcclCall::Kind::copy; calls = calls.subspan(1)) {
      issue(group, calls.front());
    }
    // This makes the current stream wait, and not the host.
    if (!calls.empty()) issue_together(group, calls)->wait();
    const Event finished = finished_[next_ticket_] = event_on(transfers_);
    if (!calls.empty()) {
      watch_.add({{calls.begin(), calls.end()},
                  teams_.at(static_cast<std::size_t>(team)),
                  [ready] { return has_happened(ready); },
                  [finished] { return has_happened(finished); }});
    }
    return next_ticket_++;
  }

  /// The first collective connects a group. It needs all members, which a later send does not involve.
  void count_members(Team team) {
    const at::Tensor count = at::ones({1}, at::TensorOptions(device_).dtype(at::kInt));
    wait(all_reduce(team, {count.data_ptr(), DType::i32, 1}));
    const int counted = count.item<int>();
    if (counted != group_of(team).getSize()) {
      throw RunError("NCCL counted {} of {} ranks; run with NCCL_DEBUG=INFO to see how they are connected", counted,
                     group_of(team).getSize());
    }
  }

  /// NCCL links two peers within their first send and receive, and both must then ask for the same directions. A
  /// schedule need not group its first transfers alike on both sides, so all links of the ring are made here.
  void greet_neighbours(Team team) {
    const int own = group_of(team).getRank();
    const int members = group_of(team).getSize();
    const at::Tensor words = at::ones({3}, at::TensorOptions(device_).dtype(at::kInt));
    const auto parcel = [&](int word, int distance) {
      return Parcel{{words.data_ptr<int>() + word, DType::i32, 1}, (own + members + distance) % members};
    };
    const std::array sends{parcel(0, 1), parcel(0, -1)};
    const std::array receives{parcel(1, -1), parcel(2, 1)};
    wait(exchange(team, sends, receives));
    compute_.synchronize();
  }

  c10::intrusive_ptr<c10d::Store> store_;
  Teams teams_;
  NcclOptions options_;
  at::Device device_;
  c10::cuda::CUDAStream compute_;
  c10::cuda::CUDAStream transfers_;
  std::map<std::size_t, Group> groups_;  ///< By the first team with those members.
  std::map<Ticket, Event> finished_;
  Ticket next_ticket_ = 0;
  TransferWatch watch_;
};

}  // namespace

std::unique_ptr<Communicator> make_nccl_communicator(const c10::intrusive_ptr<c10d::Store>& store, const Teams& teams,
                                                     const NcclOptions& options) {
  // Or else c10d polls the store for a request to dump its flight recorder, and complains once the store has closed.
  ::setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", /*overwrite=*/0);  // NOLINT(concurrency-mt-unsafe)
  // NCCL then takes each algorithm's memory as a group connects, and not at some later step.
  ::setenv("NCCL_RUNTIME_CONNECT", "0", /*overwrite=*/0);  // NOLINT(concurrency-mt-unsafe)
  return std::make_unique<NcclCommunicator>(store, teams, options);
}

std::string nccl_version() { return c10d::getNcclVersion(); }

}  // namespace zt
