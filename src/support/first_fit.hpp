#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "support/numbers.hpp"

namespace zt {

/// Lays items out in one piece of memory. Those that are never in use together may overlap.
template <class Item>
class FirstFit {
 public:
  /// Gives an item the lowest range that is free of each earlier item for which conflicts(earlier) holds.
  template <class Conflicts>
  Range place(const Item& item, std::int64_t bytes, const Conflicts& conflicts) {
    std::int64_t offset = 0;
    for (const Placed& other : placed_) {
      if (other.bytes.begin >= offset + bytes) break;
      if (other.bytes.end > offset && conflicts(other.item)) offset = other.bytes.end;
    }
    const auto above = std::ranges::upper_bound(placed_, offset, {}, [](const Placed& one) { return one.bytes.begin; });
    return placed_.insert(above, {{offset, offset + bytes}, item})->bytes;
  }

 private:
  struct Placed {
    Range bytes;
    Item item;
  };
  std::vector<Placed> placed_;  ///< In order of offset.
};

}  // namespace zt
