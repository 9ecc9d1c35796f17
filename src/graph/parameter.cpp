#include "graph/parameter.hpp"

#include <functional>
#include <numeric>

namespace zt {

std::int64_t NamedTensor::whole_elements() const {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

Window NamedTensor::window(int share) const {
  if (cut.shares == 1) return {};
  const std::int64_t inner = std::accumulate(shape.begin() + static_cast<std::ptrdiff_t>(cut.dimension) + 1,
                                             shape.end(), std::int64_t{1}, std::multiplies());
  Window window;
  for (const std::int64_t section : cut.sections) {
    const std::int64_t size = ceil_div(section, cut.shares) * inner;
    const Range run = overlap(Range{0, size}.shifted(share * size), {0, section * inner});
    if (!run.empty()) window.runs.push_back(run.shifted(window.period));
    window.period += section * inner;
  }
  return window;
}

}  // namespace zt
