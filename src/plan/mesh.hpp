#pragma once

// The ranks as a grid of named axes.

#include <array>
#include <vector>

#include "support/axes.hpp"

namespace zt {

struct Mesh {
  std::array<int, 5> sizes{1, 1, 1, 1, 1};  ///< By Axis.
  int expert_ranks = 1;

  /// How many ranks a team has.
  [[nodiscard]] int size(Axes axes) const;
  /// A rank's place in its team.
  [[nodiscard]] int index_in(Axes axes, int rank) const;
  /// The rank at a place in the team of `rank`.
  [[nodiscard]] int member(Axes axes, int rank, int index) const;
  /// Ascending; empty for a rank that is in no such team.
  [[nodiscard]] std::vector<int> members(Axes axes, int rank) const;
  /// Those of the axes that have more than one rank.
  [[nodiscard]] Axes spanned(Axes axes) const;
  /// Which share a rank has of a tensor that these axes cut, apart from the experts.
  [[nodiscard]] int window_of(Axes axes, int rank) const;

  [[nodiscard]] int world_size() const { return size(world_axes); }
  [[nodiscard]] int stages() const { return sizes.front(); }
  [[nodiscard]] int data_ranks() const { return size(data_axes); }
  [[nodiscard]] int stage_ranks() const { return size(stage_axes); }
  [[nodiscard]] int stage_of(int rank) const { return index_in({Axis::pipeline}, rank); }
  [[nodiscard]] int first_rank_of(int stage) const { return member({Axis::pipeline}, 0, stage); }
};

}  // namespace zt
