#pragma once

// Where a pipeline stage's parameters lie, and which rank owns which part.

#include <cstdint>
#include <vector>

#include "config/config.hpp"
#include "graph/parameter.hpp"
#include "plan/mesh.hpp"
#include "support/numbers.hpp"

namespace zt {

using GroupId = Id<struct GroupTag>;
using BucketId = Id<struct BucketTag>;
using BufferId = Id<struct BufferTag>;

/// What is kept of a parameter: the axes that cut it, and where it lives. Along a stage's other axes, ranks hold
/// copies.
struct Sharding {
  Axes state;      ///< Of the master weights and the optimizer. A rank updates its own part.
  Axes gradients;  ///< Those of the state, or none. If they are cut, each micro-batch's are reduced.
  Axes weights;    ///< Likewise. If they are cut, they are gathered for each use.
  Axes windows;    ///< Along these, ranks have different windows of the tensors, which the others then cut.
  Tier state_in = Tier::device;
  Tier weights_in = Tier::device;
  bool orthogonalised = false;  ///< Muon updates it.
  int granule = 1;              ///< So many elements are one block of NF4, which no owner's part splits.

  [[nodiscard]] Tier gradients_in() const { return state_in == Tier::device ? Tier::device : Tier::host; }
  /// Whether the device holds a unit's whole gradients only while it computes them.
  [[nodiscard]] bool gradients_by_unit() const { return gradients || state_in != Tier::device; }
  [[nodiscard]] bool weights_by_unit() const { return weights || weights_in != Tier::device; }
  [[nodiscard]] Axes copies() const { return stage_axes_for(windows) - state - windows; }
  auto operator<=>(const Sharding&) const = default;
};

/// What the optimizers keep for each element, by its name in checkpoints.
inline constexpr std::array moment_kinds{"first_moment", "second_moment"};

/// A group's buffers that last for the whole run. Each holds the whole group, or only a rank's own parts.
struct Residents {
  BufferId weights;
  BufferId gradients;               ///< Unless it is frozen.
  BufferId master;                  ///< fp32 weights, unless those above are such and lie with the state.
  std::vector<BufferId> optimizer;  ///< The first so many of moment_kinds.
};

struct Placement {
  ParamId parameter;
  Range elements;  ///< Within the group.
};

/// Parameters that lie together in one flat buffer; their gradients lie the same way in another.
/// The gaps between placements are padding: transfers carry it, and nothing else reads it.
struct Group {
  std::vector<Placement> placements;  ///< In order of position.
  std::int64_t elements = 0;
  std::vector<BucketId> buckets;  ///< They tile the group, in order.
  bool trainable = true;
  bool shared = false;  ///< A tied tensor that both the first and the last stage hold, sliced alike.
  Sharding sharding;
  Residents residents;
};

/// A range of a group that travels in one collective.
struct Bucket {
  GroupId group;
  /// Owner n, counted along the axes of the state, has [bounds[n], bounds[n + 1]) of the group, which may be empty.
  std::vector<std::int64_t> bounds;
  /// For each owner, where its part starts in the sharded buffers.
  std::vector<std::int64_t> shard_offsets;

  [[nodiscard]] Range whole() const { return {bounds.front(), bounds.back()}; }
  [[nodiscard]] Range part(int owner) const { return {bounds.at(owner), bounds.at(owner + 1)}; }
  [[nodiscard]] std::int64_t largest_part() const;
};

struct Layout {
  Table<GroupId, Group> groups;
  Table<BucketId, Bucket> buckets;

  [[nodiscard]] const Group& group_of(BucketId bucket) const { return groups[buckets[bucket].group]; }
  /// The range of the bucket's group that a rank keeps state for, and updates.
  [[nodiscard]] Range owned(BucketId bucket, const Mesh& mesh, int rank) const;
  /// The range that a rank answers for in the norm and in checkpoints: over all ranks, each element once.
  [[nodiscard]] Range counted(BucketId bucket, const Mesh& mesh, int rank) const;
};

}  // namespace zt
