#pragma once

// Transient buffers: when they live, and where.

#include <cstdint>
#include <map>
#include <vector>

#include "plan/plan.hpp"

namespace zt::planner {

enum class Holds : std::uint8_t {
  edge,
  region,
  weights,
  gradients,
  wire,
  wire_part,
  wire_shared,
  offloaded,
  fetched,
  matrices
};

/// Names the buffers that play one part for one micro-batch after another. They are the same size and take turns
/// in a few slots, so that a unit meets the same addresses again and its CUDA graphs can be replayed.
struct RingKey {
  Holds holds = Holds::region;
  int index = 0;  ///< Of the edge, unit, group or bucket.
  Phase phase = Phase::forward;
  Region region = Region::input;

  auto operator<=>(const RingKey&) const = default;
};
using Rings = std::map<RingKey, std::vector<BufferId>>;

/// For each transient buffer, the instructions from the first that names it to the last, or to the Wait for that
/// one. The range is empty for every other buffer.
using Lifetimes = Table<BufferId, Range>;
Lifetimes find_lifetimes(const StagePlan& stage, const Program& program);
/// Those of one tier's buffers.
Lifetimes lifetimes_in(Tier tier, const StagePlan& stage, Lifetimes lifetimes);

/// The room that a transient buffer takes in the arena.
std::int64_t arena_footprint(const Buffer& buffer);

/// The instruction at which a program's transient buffers take the most room. No arena can be smaller.
struct Fullest {
  std::int64_t instruction = 0;
  std::int64_t bytes = 0;
};
Fullest find_fullest(const StagePlan& stage, const Lifetimes& lifetimes);

/// Sets the offsets of one program's buffers in a tier, and grows the stage's arena there to hold them. It departs from
/// the rings only where they would waste memory.
void place_in_arena(StagePlan& stage, Tier tier, const Rings& rings, const Lifetimes& lifetimes);

}  // namespace zt::planner
