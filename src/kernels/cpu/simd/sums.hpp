#pragma once

// Sums along rows and down columns. Threads' partial sums are added in the order of their parts.

#include "kernels/cpu/simd/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

/// Folds the vectors of `range` in two chains, which hides half of the latency of an addition.
template <class Step, class Join>
[[gnu::flatten]] HWY_INLINE Vec fold(Range range, Vec start, const Step& step, const Join& join) {
  Vec even = start;
  Vec odd = start;
  for_spans(range, [&](Span at) {
    const Vec next = step(at, even);
    even = odd;
    odd = next;
  });
  return join(even, odd);
}

/// `step` takes a span and the sum so far, and returns the new sum.
template <class Step>
HWY_INLINE float sum_over(Range range, const Step& step) {
  return sum_of(fold(range, all(0), step, [](Vec a, Vec b) { return a + b; }));
}

/// Rounds into `out`, once, the sum over the parts of the floats that begin at `offset` in their scratch.
inline void add_up_parts(Workers& workers, int parts, Index offset, const Matrix& out, bool accumulate) {
  if (!out) return;
  const Row into = row_of(out, 0);
  for_spans({0, out.columns}, [&](Span at) {
    Vec sum = accumulate ? into[at] : all(0);
    for (int part = 0; part < parts; ++part) sum += load(workers.scratch(part, 0) + offset + at.first);
    into.set(at, sum);
  });
}

inline float* zeroed_scratch(Workers& workers, int part, Index count) {
  float* scratch = workers.scratch(part, count);
  std::fill_n(scratch, count, 0.0F);
  return scratch;
}

/// The sum of share(range, part) over shares of [0, items).
template <class Share>
double sum_of_shares(Workers& workers, Index items, Index elements_each, const Share& share) {
  const int parts = workers.split(items, elements_each, [&](Range range, int part) {
    const double sum = share(range, part);
    *workers.scratch<double>(part, 1) = sum;
  });
  double total = 0;
  for (int part = 0; part < parts; ++part) total += *workers.scratch<double>(part, 1);
  return total;
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
