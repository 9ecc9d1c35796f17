#pragma once

#include <array>
#include <cstdint>
#include <utility>

namespace zt {

/// `count` columns of a head, each `step` after the last, and where they go in another.
struct Strand {
  std::int32_t from = 0;
  std::int32_t to = 0;
  std::int32_t count = 0;
  std::int32_t from_step = 1;
  std::int32_t to_step = 1;
};

/// Builds each head of one matrix from columns of another's. What no strand reaches is zero. A source of one head
/// serves every head of the result, and a result of one head is the sum over the source's.
struct Picking {
  std::int32_t from_width = 0;
  std::int32_t to_width = 0;
  std::array<Strand, 3> strands{};

  /// The adjoint.
  [[nodiscard]] Picking reversed() const {
    Picking back{to_width, from_width, strands};
    for (Strand& strand : back.strands) {
      std::swap(strand.from, strand.to);
      std::swap(strand.from_step, strand.to_step);
    }
    return back;
  }

  [[nodiscard]] bool relates(std::int64_t from_columns, std::int64_t to_columns) const {
    for (const Strand& strand : strands) {
      const std::int32_t last = strand.count - 1;
      if (strand.from + (last * strand.from_step) >= from_width || strand.to + (last * strand.to_step) >= to_width)
        return false;
    }
    return from_columns % from_width == 0 && to_columns % to_width == 0 &&
           (from_columns == from_width || to_columns == to_width || from_columns / from_width == to_columns / to_width);
  }
};

}  // namespace zt
