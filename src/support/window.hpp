#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "support/numbers.hpp"

namespace zt {

/// Some of a flattened tensor's elements, in their order: out of each `period`, those in `runs`. An element's index
/// counts within the tensor, and its place within the window. The default window is the whole tensor.
struct Window {
  std::int64_t period = 0;
  std::vector<Range> runs;  ///< Ascending, and none empty.

  bool operator==(const Window&) const = default;

  [[nodiscard]] bool is_whole() const { return period == 0; }
  /// How many of the window's elements come before an index.
  [[nodiscard]] std::int64_t count_before(std::int64_t index) const;
  [[nodiscard]] std::int64_t index_at(std::int64_t place) const;
  /// Calls visit(indices, places) for each unbroken run of some places.
  void for_each_run(Range places, const std::function<void(Range, Range)>& visit) const;
  /// Fills `into` with some places, from few calls of read(indices, values).
  void gather(Range places, std::span<float> into, const std::function<void(Range, std::span<float>)>& read) const;
};

/// Whether each element of a tensor is in exactly one of the windows.
bool tile(std::span<const Window> windows, std::int64_t elements);

}  // namespace zt
