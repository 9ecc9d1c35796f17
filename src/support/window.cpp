#include "support/window.hpp"

#include <algorithm>

namespace zt {
namespace {

std::int64_t count_below(const std::vector<Range>& runs, std::int64_t end) {
  std::int64_t count = 0;
  for (const Range& run : runs) count += overlap(run, {0, end}).size();
  return count;
}

/// The indices from a place to the end of its run.
Range rest_of_run(const Window& window, std::int64_t place) {
  const std::int64_t in_period = count_below(window.runs, window.period);
  std::int64_t skipped = place % in_period;
  auto run = window.runs.begin();
  for (; skipped >= run->size(); ++run) skipped -= run->size();
  return Range{run->begin + skipped, run->end}.shifted(place / in_period * window.period);
}

}  // namespace

std::int64_t Window::count_before(std::int64_t index) const {
  return is_whole() ? index : (index / period * count_below(runs, period)) + count_below(runs, index % period);
}

std::int64_t Window::index_at(std::int64_t place) const { return is_whole() ? place : rest_of_run(*this, place).begin; }

void Window::for_each_run(Range places, const std::function<void(Range, Range)>& visit) const {
  while (!places.empty()) {
    const Range rest = is_whole() ? places : rest_of_run(*this, places.begin);
    const Range run{0, std::min(rest.size(), places.size())};
    visit(run.shifted(rest.begin), run.shifted(places.begin));
    places.begin += run.size();
  }
}

void Window::gather(Range places, std::span<float> into,
                    const std::function<void(Range, std::span<float>)>& read) const {
  constexpr std::int64_t most_at_once = std::int64_t{1} << 18U;
  std::vector<float> around;
  for (Range part{places.begin, places.begin}; part.end < places.end;) {
    const std::int64_t first = index_at(part.end);
    part = {part.end, std::min(places.end, count_before(first + most_at_once))};
    const Range indices{first, index_at(part.end - 1) + 1};
    if (indices.size() == part.size()) {
      read(indices, into.subspan(part.begin - places.begin, part.size()));
      continue;
    }
    around.resize(indices.size());
    read(indices, around);
    for_each_run(part, [&](Range from, Range to) {
      std::copy_n(&around[from.begin - first], from.size(), &into[to.begin - places.begin]);
    });
  }
}

bool tile(std::span<const Window> windows, std::int64_t elements) {
  if (windows.empty()) return false;
  const std::int64_t period = windows.front().period;
  if (period == 0) return windows.size() == 1 && windows.front().runs.empty();
  std::vector<Range> runs;
  for (const Window& window : windows) {
    if (window.period != period || !std::ranges::is_sorted(window.runs, {}, &Range::begin)) return false;
    runs.insert(runs.end(), window.runs.begin(), window.runs.end());
  }
  std::ranges::sort(runs, {}, &Range::begin);
  std::int64_t end = 0;
  for (const Range& run : runs) {
    if (run.begin != end || run.empty()) return false;
    end = run.end;
  }
  return end == period && elements % period == 0;
}

}  // namespace zt
