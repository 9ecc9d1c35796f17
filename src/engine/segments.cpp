#include "engine/segments.hpp"

#include <algorithm>
#include <bit>

#include "support/error.hpp"

namespace zt {
namespace {

/// FlashAttention works on tiles of this many tokens, and takes a longest segment of 1 for decoding.
constexpr std::int64_t least_longest = 128;

std::int64_t power_of_two_from(std::int64_t value) {
  return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(value)));
}

/// Calls visit(positions) for each part.
template <class Visit>
void for_each_part(std::span<const std::int32_t> positions, std::int64_t part_tokens, const Visit& visit) {
  for (std::int64_t first = 0; first < std::ssize(positions); first += part_tokens) {
    visit(positions.subspan(first, std::min(part_tokens, std::ssize(positions) - first)));
  }
}

}  // namespace

Segments find_segments(std::span<const std::int32_t> positions, const SegmentLimits& limits,
                       std::vector<std::int32_t>& bounds) {
  const std::int64_t length = limits.sequence_length;
  Segments found{.rows_per_part = std::ssize(positions) / length, .longest = std::ranges::max(positions) + 1};
  for (;; found.rows_per_part = ceil_div(found.rows_per_part, 2)) {
    found.count = 0;
    for_each_part(positions, found.rows_per_part * length,
                  [&](auto part) { found.count = std::max<std::int64_t>(found.count, std::ranges::count(part, 0)); });
    if (found.count <= limits.most_per_part) break;
    expect(found.rows_per_part > 1, "rows have no more segments than their dataset says");
  }
  if (limits.coarse) {
    found.count = std::min(power_of_two_from(found.count), limits.most_per_part);
    found.longest = power_of_two_from(found.longest);
  }
  found.longest = std::min(std::max(found.longest, least_longest), length);
  for_each_part(positions, found.rows_per_part * length, [&](auto part) {
    const std::size_t end = bounds.size() + found.count + 1;
    for (std::int32_t token = 0; token < std::ssize(part); ++token) {
      if (part[token] == 0) bounds.push_back(token);
    }
    bounds.resize(end, static_cast<std::int32_t>(part.size()));
  });
  return found;
}

std::int64_t most_segment_bounds(std::int64_t rows, int examples_per_row) {
  // A last part that is short, and a coarse count, each take less than twice the room.
  return 4 * rows * (examples_per_row + 2);
}

}  // namespace zt
