#include "plan/arena.hpp"

#include <algorithm>
#include <functional>
#include <limits>
#include <queue>
#include <utility>

#include "plan/instruction.hpp"
#include "support/first_fit.hpp"

namespace zt::planner {
namespace {

/// Packing takes quadratic time. Above this many slots, as under GPipe with hundreds of micro-batches, a ring's
/// slots are packed as one block.
constexpr std::size_t most_blocks = 3000;
/// A tighter arena is worth more addresses for each unit only if it saves this share.
constexpr double worthwhile_saving = 0.02;

/// Roughly how many comparisons further attempts at a packing may take.
constexpr std::size_t packing_effort = 4'000'000;
constexpr std::size_t most_attempts = 12;
/// The factor by which the rank of a block that sticks out grows for the next attempt.
constexpr double promotion = 1.5;

using Ring = std::vector<BufferId>;

/// A piece of the arena, which may lie where other blocks do while it is not in use.
struct Block {
  std::int64_t bytes = 0;
  std::vector<Range> in_use;                               ///< Ranges of instructions, in order.
  std::vector<std::pair<BufferId, std::int64_t>> buffers;  ///< With their offsets in the block.
};

struct Packing {
  std::vector<std::int64_t> offsets;  ///< Of each block.
  std::int64_t bytes = 0;
};

/// A ring's buffers in order of birth, each with the lowest slot that was free then.
struct SlotAssignment {
  std::vector<std::pair<BufferId, int>> buffers;
  int slots = 0;
};

SlotAssignment assign_slots(Ring ring, const Lifetimes& lifetimes) {
  std::ranges::sort(ring, {}, [&](BufferId id) { return lifetimes[id].begin; });
  using Taken = std::pair<std::int64_t, int>;  // Until when, and which slot.
  std::priority_queue<Taken, std::vector<Taken>, std::greater<>> taken;
  std::priority_queue<int, std::vector<int>, std::greater<>> vacant;
  SlotAssignment assignment;
  for (const BufferId id : ring) {
    for (; !taken.empty() && taken.top().first <= lifetimes[id].begin; taken.pop()) vacant.push(taken.top().second);
    if (vacant.empty()) vacant.push(assignment.slots++);
    assignment.buffers.emplace_back(id, vacant.top());
    taken.emplace(lifetimes[id].end, vacant.top());
    vacant.pop();
  }
  return assignment;
}

std::vector<Block> make_blocks(const StagePlan& stage, const std::vector<Ring>& rings, const Lifetimes& lifetimes) {
  std::vector<SlotAssignment> assignments;
  std::size_t slots = 0;
  for (const Ring& ring : rings) slots += assignments.emplace_back(assign_slots(ring, lifetimes)).slots;
  const bool whole_rings = slots > most_blocks;

  std::vector<Block> blocks;
  for (const SlotAssignment& assignment : assignments) {
    const std::size_t first = blocks.size();
    blocks.resize(first + (whole_rings ? 1 : assignment.slots));
    for (const auto& [id, slot] : assignment.buffers) {
      Block& block = blocks[first + (whole_rings ? 0 : slot)];
      const std::int64_t bytes = arena_footprint(stage.buffers[id]);
      const std::int64_t offset = whole_rings ? slot * bytes : 0;
      block.bytes = std::max(block.bytes, offset + bytes);
      block.buffers.emplace_back(id, offset);
      if (block.in_use.empty() || block.in_use.back().end < lifetimes[id].begin) block.in_use.push_back(lifetimes[id]);
      block.in_use.back().end = std::max(block.in_use.back().end, lifetimes[id].end);
    }
  }
  return blocks;
}

bool ever_together(const Block& a, const Block& b) {
  auto left = a.in_use.begin();
  auto right = b.in_use.begin();
  while (left != a.in_use.end() && right != b.in_use.end()) {
    if (left->end <= right->begin) {
      ++left;
    } else if (right->end <= left->begin) {
      ++right;
    } else {
      return true;
    }
  }
  return false;
}

/// Puts each block at the lowest offset that is free whenever it is in use, those of the highest rank first.
Packing first_fit(const std::vector<Block>& blocks, const std::vector<double>& ranks) {
  std::vector<std::pair<double, std::size_t>> order;
  order.reserve(blocks.size());
  for (std::size_t i = 0; i < blocks.size(); ++i) order.emplace_back(-ranks[i], i);
  std::ranges::sort(order);

  FirstFit<const Block*> memory;
  Packing packing{.offsets = std::vector<std::int64_t>(blocks.size())};
  for (const auto& [rank, index] : order) {
    const Block& block = blocks[index];
    const Range bytes =
        memory.place(&block, block.bytes, [&](const Block* other) { return ever_together(block, *other); });
    packing.offsets[index] = bytes.begin;
    packing.bytes = std::max(packing.bytes, bytes.end);
  }
  return packing;
}

double by_size(const Block& block) { return static_cast<double>(block.bytes); }

double by_time(const Block& block) {
  std::int64_t instructions = 0;
  for (const Range& range : block.in_use) instructions += range.size();
  return static_cast<double>(instructions);
}

double by_area(const Block& block) { return by_size(block) * by_time(block); }

bool is_worth_it(std::int64_t tighter_bytes, std::int64_t bytes) {
  return static_cast<double>(tighter_bytes) < (1 - worthwhile_saving) * static_cast<double>(bytes);
}

/// Activations, whose lives nest, pack best by time, and gathered weights and gradients by size. From each of
/// these orders, blocks that stick out are then moved up the order, for as long as that is cheap.
Packing pack(const std::vector<Block>& blocks, std::int64_t least_bytes) {
  std::size_t uses = 0;
  for (const Block& block : blocks) uses += block.in_use.size();
  const std::size_t attempts = std::clamp<std::size_t>(packing_effort / ((uses * blocks.size()) + 1), 1, most_attempts);
  Packing best{.bytes = std::numeric_limits<std::int64_t>::max()};
  for (const auto rank_of : {by_time, by_size, by_area}) {
    std::vector<double> ranks(blocks.size());
    std::ranges::transform(blocks, ranks.begin(), rank_of);
    for (std::size_t attempt = 0; attempt < attempts && is_worth_it(least_bytes, best.bytes); ++attempt) {
      Packing packing = first_fit(blocks, ranks);
      for (std::size_t i = 0; i < blocks.size(); ++i) {
        if (packing.offsets[i] + blocks[i].bytes > least_bytes) ranks[i] *= promotion;
      }
      if (packing.bytes < best.bytes) best = std::move(packing);
    }
  }
  return best;
}

/// Joins the rings of one purpose and size.
std::vector<Ring> pooled_by_size(const StagePlan& stage, const std::vector<Ring>& rings, Purpose purpose) {
  std::map<std::int64_t, Ring> pools;
  std::vector<Ring> pooled;
  for (const Ring& ring : rings) {
    const Buffer& buffer = stage.buffers[ring.front()];
    Ring& into = buffer.purpose == purpose ? pools[arena_footprint(buffer)] : pooled.emplace_back();
    into.insert(into.end(), ring.begin(), ring.end());
  }
  for (auto& [bytes, pool] : pools) pooled.push_back(std::move(pool));
  return pooled;
}

/// Interleaved chunks, whose peaks alternate, then share their slots.
std::vector<Ring> pooled_activations(const StagePlan& stage, const std::vector<Ring>& rings) {
  return pooled_by_size(stage, rings, Purpose::activations);
}

/// No rings at all, if there are few enough buffers: a gradient can then take the place of whichever
/// micro-batch's activations have just gone.
std::vector<Ring> one_by_one(const StagePlan& /*stage*/, const std::vector<Ring>& rings) {
  std::vector<Ring> singles;
  for (const Ring& ring : rings) {
    for (const BufferId id : ring) singles.push_back({id});
    if (singles.size() > most_blocks) return {};
  }
  return singles;
}

}  // namespace

Lifetimes find_lifetimes(const StagePlan& stage, const Program& program) {
  Lifetimes lifetimes(stage.buffers.size());
  Table<TransferId, const Instruction*> starts(program.transfers);
  std::vector<BufferId> named;
  for (std::int64_t at = 0; at < std::ssize(program.instructions); ++at) {
    const Instruction& instruction = program.instructions[at];
    if (const TransferId started = started_transfer(instruction)) starts[started] = &instruction;
    const Wait* wait = std::get_if<Wait>(&instruction);
    list_buffers(wait != nullptr ? *starts[wait->transfer] : instruction, named);
    for (const BufferId id : named) {
      if (stage.buffers[id].lifetime != Lifetime::transient) continue;
      lifetimes[id] = {lifetimes[id].empty() ? at : lifetimes[id].begin, at + 1};
    }
  }
  return lifetimes;
}

Lifetimes lifetimes_in(Tier tier, const StagePlan& stage, Lifetimes lifetimes) {
  for (const BufferId id : lifetimes.ids()) {
    if (stage.buffers[id].tier != tier) lifetimes[id] = {};
  }
  return lifetimes;
}

std::int64_t arena_footprint(const Buffer& buffer) {
  return round_up(buffer.elements * size_of(buffer.dtype), alignment_bytes);
}

Fullest find_fullest(const StagePlan& stage, const Lifetimes& lifetimes) {
  std::vector<std::int64_t> change;
  for (const BufferId id : lifetimes.ids()) {
    if (lifetimes[id].empty()) continue;
    if (std::ssize(change) <= lifetimes[id].end) change.resize(lifetimes[id].end + 1);
    change[lifetimes[id].begin] += arena_footprint(stage.buffers[id]);
    change[lifetimes[id].end] -= arena_footprint(stage.buffers[id]);
  }
  Fullest fullest;
  std::int64_t bytes = 0;
  for (std::int64_t at = 0; at < std::ssize(change); ++at) {
    bytes += change[at];
    if (bytes > fullest.bytes) fullest = {at, bytes};
  }
  return fullest;
}

void place_in_arena(StagePlan& stage, Tier tier, const Rings& rings, const Lifetimes& lifetimes) {
  std::vector<Ring> strict;
  strict.reserve(rings.size());
  for (const auto& [key, ring] : rings) {
    if (stage.buffers[ring.front()].tier == tier) strict.push_back(ring);
  }
  if (strict.empty()) return;
  // Each bucket has a ring for its copy on the wire, and small buckets are very many.
  if (strict.size() > most_blocks) strict = pooled_by_size(stage, strict, Purpose::buffers);
  const std::int64_t least_bytes =
      std::max(stage.arena_bytes[tier], find_fullest(stage, lifetimes_in(tier, stage, lifetimes)).bytes);
  std::vector<Block> blocks = make_blocks(stage, strict, lifetimes);
  Packing best = pack(blocks, least_bytes);
  for (const auto regroup : {pooled_activations, one_by_one}) {
    if (!is_worth_it(least_bytes, best.bytes)) break;
    std::vector<Block> looser = make_blocks(stage, regroup(stage, strict), lifetimes);
    if (looser.empty()) continue;
    Packing other = pack(looser, least_bytes);
    if (!is_worth_it(other.bytes, best.bytes)) continue;
    blocks = std::move(looser);
    best = std::move(other);
  }
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    for (const auto& [id, within] : blocks[i].buffers) stage.buffers[id].arena_offset_bytes = best.offsets[i] + within;
  }
  stage.arena_bytes[tier] = std::max(stage.arena_bytes[tier], best.bytes);
}

}  // namespace zt::planner
