// Checks that transfers cannot deadlock under the strictest transport: sends block, and a rank runs its
// transfers, of all teams, one at a time in the order issued.

#include <algorithm>
#include <deque>

#include "plan/verify/rules.hpp"

namespace zt::verifier {
namespace {

/// What the other ranks must agree on about a transfer.
struct Signature {
  std::size_t kind = 0;
  Collective::Kind collective = Collective::Kind::all_reduce;
  Axes axes;
  BucketId bucket;
  std::vector<int> send_peers;
  std::vector<int> receive_peers;
  std::pair<std::int64_t, std::int64_t> bytes;  ///< Given and got, in a redistribution.

  bool operator==(const Signature&) const = default;
};

struct Issued {
  Signature signature;
  Site site;
};

std::optional<Signature> signature_of(const Instruction& instruction) {
  Signature signature{.kind = instruction.index()};
  if (const auto* collective = std::get_if<Collective>(&instruction)) {
    signature = {instruction.index(), collective->kind, collective->axes, collective->bucket};
  } else if (const auto* redistribute = std::get_if<Redistribute>(&instruction)) {
    signature.axes = redistribute->axes;
    signature.bytes = {redistribute->from.bytes.size(), redistribute->into.bytes.size()};
  } else if (const auto* batch = std::get_if<Orthogonalise>(&instruction)) {
    signature.axes = batch->axes;
  } else if (const auto* exchange = std::get_if<Exchange>(&instruction)) {
    for (const Message& send : exchange->sends) signature.send_peers.push_back(send.peer_stage);
    for (const Message& receive : exchange->receives) signature.receive_peers.push_back(receive.peer_stage);
  } else if (!std::holds_alternative<Agree>(instruction)) {
    return std::nullopt;
  }
  return signature;
}

std::deque<Issued> transfers_of(Site site) {
  std::deque<Issued> transfers;
  for (site.instruction = 0; site.instruction < std::ssize(site.program->instructions); ++site.instruction) {
    if (auto signature = signature_of(site.program->instructions[site.instruction])) {
      transfers.push_back({std::move(*signature), site});
    }
  }
  return transfers;
}

void check_same_transfers(const std::deque<Issued>& expected, Site replica) {
  const std::deque<Issued> issued = transfers_of(replica);
  for (std::size_t i = 0; i < issued.size(); ++i) {
    issued[i].site.require(i < expected.size() && issued[i].signature == expected[i].signature, Rule::order,
                           "the stage's first rank issues another transfer at this point");
  }
  replica.instruction = static_cast<int>(replica.program->instructions.size());
  replica.require(issued.size() == expected.size(), Rule::order, "the stage's first rank issues more transfers");
}

/// Runs one replica's pipeline. As all replicas issue the same transfers, theirs among themselves never block it.
class Simulation {
 public:
  Simulation(const Plan& plan, std::vector<std::deque<Issued>> queues) : plan_(plan), queues_(std::move(queues)) {}

  void run() {
    for (bool progress = true; progress;) {
      progress = false;
      for (int stage = 0; stage < std::ssize(queues_); ++stage) {
        while (!queues_[stage].empty() && advance(stage)) progress = true;
      }
    }
    for (const std::deque<Issued>& queue : queues_) {
      if (!queue.empty()) queue.front().site.fail(Rule::order, "it waits for ever for its peers");
    }
  }

 private:
  [[nodiscard]] const Instruction& head(int stage) const {
    const Site& site = queues_[stage].front().site;
    return site.program->instructions[site.instruction];
  }

  template <class Kind>
  [[nodiscard]] bool is_at(int stage) const {
    return !queues_[stage].empty() && std::holds_alternative<Kind>(head(stage));
  }

  [[nodiscard]] bool is_at_shared_sum(int stage) const {
    return !queues_[stage].empty() && queues_[stage].front().signature.axes.has(Axis::ends);
  }

  bool advance(int stage) {
    if (is_at<Exchange>(stage)) return advance_exchange(stage);
    if (is_at_shared_sum(stage)) return advance_shared(stage);
    if (is_at<Agree>(stage)) return advance_world();
    queues_[stage].pop_front();
    return true;
  }

  bool advance_exchange(int stage) {
    Issued& mine = queues_[stage].front();
    const auto delivered = [&](int peer) {
      mine.site.require(peer >= 0 && peer < std::ssize(queues_) && peer != stage, Rule::order, "there is no such peer");
      if (!is_at<Exchange>(peer)) return false;
      std::vector<int>& receives = queues_[peer].front().signature.receive_peers;
      const auto receive = std::ranges::find(receives, stage);
      if (receive == receives.end()) return false;
      receives.erase(receive);
      return true;
    };
    const bool sent_any = std::erase_if(mine.signature.send_peers, delivered) > 0;
    if (!mine.signature.send_peers.empty() || !mine.signature.receive_peers.empty()) return sent_any;
    queues_[stage].pop_front();
    return true;
  }

  bool advance_shared(int stage) {
    const int last = plan_.mesh.stages() - 1;
    const Site& site = queues_[stage].front().site;
    site.require(last > 0 && (stage == 0 || stage == last), Rule::order, "only the pipeline's two ends share tensors");
    if (!is_at_shared_sum(0) || !is_at_shared_sum(last)) return false;
    const auto identity = [&](int end) {
      const Layout& layout = plan_.stages[end].layout;
      const Bucket& bucket = layout.buckets[queues_[end].front().signature.bucket];
      return std::pair(layout.groups[bucket.group].placements.at(0).parameter, bucket.whole());
    };
    site.require(identity(0) == identity(last), Rule::order, "the other end of the pipeline sums another bucket");
    queues_.front().pop_front();
    queues_.back().pop_front();
    return true;
  }

  bool advance_world() {
    for (int stage = 0; stage < std::ssize(queues_); ++stage) {
      if (!is_at<Agree>(stage)) return false;
    }
    for (std::deque<Issued>& queue : queues_) queue.pop_front();
    return true;
  }

  const Plan& plan_;
  std::vector<std::deque<Issued>> queues_;
};

}  // namespace

void check_order(const Plan& plan, const ModelProfile& model, std::span<const Program* const> program_of_rank) {
  std::vector<std::deque<Issued>> queues;
  for (int stage = 0; stage < plan.mesh.stages(); ++stage) {
    const int first = plan.mesh.first_rank_of(stage);
    queues.push_back(transfers_of({&model, &plan.stages[stage], program_of_rank[first], first}));
    for (int replica = 1; replica < plan.mesh.stage_ranks(); ++replica) {
      const int rank = first + replica;
      if (program_of_rank[rank] == program_of_rank[first]) continue;
      check_same_transfers(queues.back(), {&model, &plan.stages[stage], program_of_rank[rank], rank});
    }
  }
  Simulation(plan, std::move(queues)).run();
}

}  // namespace zt::verifier
