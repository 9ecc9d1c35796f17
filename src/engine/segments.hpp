#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/kernels.hpp"

namespace zt {

struct SegmentLimits {
  std::int64_t sequence_length = 0;
  std::int64_t most_per_part = 0;  ///< At least what one row can have.
  /// Rounds the count and the longest length up to powers of two, so that a few recorded graphs serve all batches.
  bool coarse = false;
};

/// Finds the segments that start where a position is 0, and appends their bounds. The result does not point to them.
Segments find_segments(std::span<const std::int32_t> positions, const SegmentLimits& limits,
                       std::vector<std::int32_t>& bounds);

/// How many bounds that can come to, for rows of up to `examples_per_row` examples.
std::int64_t most_segment_bounds(std::int64_t rows, int examples_per_row);

}  // namespace zt
