#include "plan/mesh.hpp"

#include <algorithm>

namespace zt {
namespace {

/// Calls visit(count, distance) for each of the axes, innermost first: its team's ranks are so many, and so far apart.
template <class Visit>
void for_each_axis(const Mesh& mesh, Axes axes, const Visit& visit) {
  int distance = 1;
  for (std::size_t axis = mesh.sizes.size(); axis-- > 0; distance *= mesh.sizes.at(axis)) {
    if (axes.has(static_cast<Axis>(axis))) visit(mesh.sizes.at(axis), distance);
  }
  if (axes.has(Axis::ends) && mesh.stages() > 1) visit(2, distance - (distance / mesh.stages()));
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
  return RowRanks{size({Axis::context}), size({Axis::tensor})}.along(axes).column_share(index_in(axes, rank));
}

Axes Mesh::spanned(Axes axes) const {
  for (const Axis axis : {Axis::pipeline, Axis::replica, Axis::shard, Axis::context, Axis::tensor, Axis::ends}) {
    if (size({axis}) == 1) axes = axes - Axes{axis};
  }
  return axes;
}

}  // namespace zt
