#include "plan/traffic.hpp"

#include <algorithm>
#include <map>
#include <tuple>

namespace zt {
namespace {

/// The bytes of one rank's parts, over all of a step's collectives in one team.
struct Parts {
  std::int64_t gathered = 0;   ///< It sends these to each peer.
  std::int64_t scattered = 0;  ///< Each peer sends it these.
  std::int64_t summed = 0;     ///< Of all-reduces, which scatter and gather equal shares of this.
};

/// For each team, the parts of each of the stage's ranks.
std::map<Axes, std::vector<Parts>> count_parts(const StagePlan& stage, const Mesh& mesh,
                                               std::span<const RankPrediction> ranks) {
  std::map<std::tuple<Axes, Collective::Kind, BucketId, bool>, std::int64_t> bytes_per_element;
  std::map<Axes, std::int64_t> activation_bytes;  // For each peer.
  for (const Instruction& instruction : stage.train.instructions) {
    if (const auto* one = std::get_if<Redistribute>(&instruction))
      activation_bytes[one->axes] += std::max(one->from.bytes.size(), one->into.bytes.size()) / mesh.size(one->axes);
    if (const auto* one = std::get_if<Collective>(&instruction)) {
      const bool whole = one->kind == Collective::Kind::all_reduce && one->data.extent == Extent::whole;
      bytes_per_element[{one->axes, one->kind, one->bucket, whole}] += size_of(stage.buffers[one->data.buffer].dtype);
    }
  }
  constexpr std::array fields{&Parts::gathered, &Parts::scattered, &Parts::summed};
  std::map<Axes, std::vector<Parts>> teams;
  for (const auto& [axes, bytes] : activation_bytes) teams[axes].assign(ranks.size(), {.gathered = bytes});
  for (const auto& [key, width] : bytes_per_element) {
    const auto& [axes, kind, bucket, whole] = key;
    std::vector<Parts>& parts = teams.try_emplace(axes, ranks.size()).first->second;
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      const Range range =
          whole ? stage.layout.buckets[bucket].whole() : stage.layout.owned(bucket, mesh, ranks[i].rank);
      parts[i].*fields.at(static_cast<std::size_t>(kind)) += width * range.size();
    }
  }
  return teams;
}

/// Some of a team's ranks.
struct Peers {
  std::int64_t count = 0;
  std::int64_t scattered = 0;
};

void add_collectives(const Mesh& mesh, Axes axes, const std::vector<Parts>& parts, int ranks_per_node,
                     std::span<RankPrediction> ranks) {
  constexpr int anywhere = -1;
  std::map<std::pair<int, int>, Peers> found;  // By the team's first rank, and by node.
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    const int first = mesh.member(axes, ranks[i].rank, 0);
    const auto add = [&](int rank) {
      for (const int node : {anywhere, rank / ranks_per_node}) {
        ++found[{first, node}].count;
        found[{first, node}].scattered += parts[i].scattered;
      }
    };
    add(ranks[i].rank);
    if (axes.has(Axis::ends)) add(mesh.member(axes, ranks[i].rank, 1 - mesh.index_in(axes, ranks[i].rank)));
  }
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    const int first = mesh.member(axes, ranks[i].rank, 0);
    const Peers all = found.at({first, anywhere});
    const auto sent_beyond = [&](const Peers& near) {
      const std::int64_t peers = all.count - near.count;
      return (parts[i].gathered * peers) + (all.scattered - near.scattered) + (2 * parts[i].summed * peers / all.count);
    };
    ranks[i].bytes_sent_per_step += sent_beyond({1, parts[i].scattered});
    ranks[i].bytes_between_nodes_per_step += sent_beyond(found.at({first, ranks[i].rank / ranks_per_node}));
  }
}

/// Muon's directions go from those who count them to each matrix's owner, and back to all copies. Owners and holders
/// are taken to be evenly mixed.
void add_orthogonalisation(const StagePlan& stage, const Mesh& mesh, const ModelProfile& model, int ranks_per_node,
                           std::span<RankPrediction> ranks) {
  std::map<ParamId, int> copies;
  for (const Group& group : stage.layout.groups) {
    for (const Placement& placement : group.placements)
      copies[placement.parameter] = mesh.size(group.sharding.copies());
  }
  std::int64_t to_owners = 0;
  std::vector<std::int64_t> back(ranks.size());
  for (const Instruction& instruction : stage.train.instructions) {
    const auto* batch = std::get_if<Orthogonalise>(&instruction);
    if (batch == nullptr) continue;
    for (const WholeMatrix& matrix : batch->matrices) {
      const NamedTensor& tensor = model.parameters[matrix.parameter].parts.at(matrix.part);
      const std::int64_t bytes =
          tensor.whole_elements() / tensor.matrices * size_of(stage.buffers[batch->pieces].dtype);
      to_owners += bytes;
      back.at(matrix.owner) += bytes * copies.at(matrix.parameter);
    }
  }
  const std::int64_t all = std::ssize(ranks);
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    const std::int64_t for_each_peer = ((to_owners / all) + back[i]) / all;
    ranks[i].bytes_sent_per_step += for_each_peer * (all - 1);
    ranks[i].bytes_between_nodes_per_step += for_each_peer * std::max<std::int64_t>(all - ranks_per_node, 0);
  }
}

void add_moves(const StagePlan& stage, const Mesh& mesh, std::span<RankPrediction> ranks) {
  const auto width = [&](BufferId buffer) { return size_of(stage.buffers[buffer].dtype); };
  std::map<BucketId, std::int64_t> bytes_per_owned;
  std::int64_t activation_bytes = 0;
  for (const Instruction& instruction : stage.train.instructions) {
    if (const auto* copy = std::get_if<Copy>(&instruction); copy != nullptr && copy->transfer) {
      const BufferId on_host =
          stage.buffers[copy->from.buffer].tier == Tier::host ? copy->from.buffer : copy->into.buffer;
      if (copy->bucket) {
        bytes_per_owned[copy->bucket] += (copy->adds ? 2 : 1) * width(on_host);
      } else {
        activation_bytes += stage.buffers[on_host].elements * width(on_host);
      }
    } else if (const auto* update = std::get_if<Update>(&instruction)) {
      const Group& group = stage.layout.group_of(update->bucket);
      const Sharding& sharding = group.sharding;
      std::int64_t& bytes = bytes_per_owned[update->bucket];
      if (sharding.gradients_in() != sharding.weights_in)
        bytes += width(sharding.weights_in == Tier::host ? group.residents.weights : group.residents.master);
      if (sharding.orthogonalised && sharding.gradients_in() == Tier::host)
        bytes += 2 * width(group.residents.gradients);
    }
  }
  std::erase_if(bytes_per_owned, [](const auto& entry) { return entry.second == 0; });
  for (RankPrediction& rank : ranks) {
    rank.bytes_moved_per_step = activation_bytes;
    for (const auto& [bucket, bytes] : bytes_per_owned)
      rank.bytes_moved_per_step += bytes * stage.layout.owned(bucket, mesh, rank.rank).size();
  }
}

}  // namespace

void add_traffic(const StagePlan& stage, const Mesh& mesh, const ModelProfile& model, int ranks_per_node,
                 std::span<RankPrediction> ranks) {
  std::int64_t collectives = mesh.world_size() > 1 ? 1 : 0;
  std::map<int, std::int64_t> bytes_by_stage;
  for (const Instruction& instruction : stage.train.instructions) {
    if (std::holds_alternative<Collective>(instruction) || std::holds_alternative<Redistribute>(instruction))
      ++collectives;
    if (const auto* exchange = std::get_if<Exchange>(&instruction)) {
      for (const auto& [buffer, peer] : exchange->sends) {
        bytes_by_stage[peer] += stage.buffers[buffer].elements * size_of(stage.buffers[buffer].dtype);
      }
    }
  }
  for (RankPrediction& rank : ranks) {
    rank.collectives_per_step = collectives;
    for (const auto& [peer_stage, bytes] : bytes_by_stage) {
      const int peer = mesh.member({Axis::pipeline}, rank.rank, peer_stage);
      rank.bytes_sent_per_step += bytes;
      if (peer / ranks_per_node != rank.rank / ranks_per_node) rank.bytes_between_nodes_per_step += bytes;
    }
  }
  for (const auto& [axes, parts] : count_parts(stage, mesh, ranks))
    add_collectives(mesh, axes, parts, ranks_per_node, ranks);
  add_orthogonalisation(stage, mesh, model, ranks_per_node, ranks);
  add_moves(stage, mesh, ranks);
}

}  // namespace zt
