#include "plan/mesh.hpp"

#include <algorithm>

namespace zt {
namespace {

/// Calls visit(count, distance) for each of the axes, innermost first: its team's ranks are so many, and so far apart.
template <class Visit>
void for_each_axis(const Mesh& mesh, Axes axes, const Visit& visit) {
  const auto [stages, replicas, shards, context, tensor] = mesh.sizes;
  const int stage_ranks = replicas * shards * context * tensor;
  const auto along = [&](Axis axis, int count, int distance) {
    if (axes.has(axis) && count > 1) visit(count, distance);
  };
  along(Axis::tensor, tensor, 1);
  along(Axis::expert, mesh.expert_ranks, tensor);
  along(Axis::expert_shard, shards * context / mesh.expert_ranks, mesh.expert_ranks * tensor);
  along(Axis::context, context, tensor);
  along(Axis::shard, shards, context * tensor);
  along(Axis::replica, replicas, shards * context * tensor);
  along(Axis::pipeline, stages, stage_ranks);
  along(Axis::ends, std::min(stages, 2), (stages - 1) * stage_ranks);
}

}  // namespace

int Mesh::size(Axes axes) const {
  int ranks = 1;
  for_each_axis(*this, axes, [&](int count, int /*distance*/) { ranks *= count; });
  return ranks;
}

int Mesh::index_in(Axes axes, int rank) const {
  int index = 0;
  int weight = 1;
  for_each_axis(*this, axes, [&](int count, int distance) {
    index += rank / distance % count * weight;
    weight *= count;
  });
  return index;
}

int Mesh::member(Axes axes, int rank, int index) const {
  int found = rank;
  for_each_axis(*this, axes, [&](int count, int distance) {
    found += ((index % count) - (rank / distance % count)) * distance;
    index /= count;
  });
  return found;
}

std::vector<int> Mesh::members(Axes axes, int rank) const {
  if (axes.has(Axis::ends) && stage_of(rank) != 0 && stage_of(rank) != stages() - 1) return {};
  std::vector<int> ranks(size(axes));
  std::ranges::generate(ranks, [&, index = 0]() mutable { return member(axes, rank, index++); });
  return ranks;
}

int Mesh::window_of(Axes axes, int rank) const {
  return RowRanks{size({Axis::context}), size({Axis::tensor})}.along(axes).column_share(
      index_in(axes & row_axes, rank));
}

Axes Mesh::spanned(Axes axes) const {
  for (const Axis axis : {Axis::pipeline, Axis::replica, Axis::shard, Axis::context, Axis::tensor, Axis::ends,
                          Axis::expert, Axis::expert_shard}) {
    if (size({axis}) == 1) axes = axes - Axes{axis};
  }
  return axes;
}

}  // namespace zt
