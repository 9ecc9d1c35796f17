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

}  // namespace

void add_traffic(const StagePlan& stage, const Mesh& mesh, int ranks_per_node, std::span<RankPrediction> ranks) {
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
}

}  // namespace zt
