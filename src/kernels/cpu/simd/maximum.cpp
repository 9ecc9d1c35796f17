#include <atomic>

#include "kernels/cpu/simd/simd.hpp"
#include "kernels/ops/maximum.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

void raise_maximum(float* maximum, Row row, Range columns) {
  if (maximum == nullptr) return;
  // Without their signs, floats are ordered as their bits are, with NaN on top.
  Words largest = all_words(0);
  for_spans(columns, [&](Span at) { largest = hn::Max(largest, hn::BitCast(words, hn::Abs(row[at]))); });
  const std::uint32_t bits = hn::ReduceMax(words, largest);
  const std::atomic_ref shared(*maximum);
  for (float seen = shared.load(); bits > bits_of(seen) && !shared.compare_exchange_weak(seen, float_of(bits));) {
  }
}

template <>
void run(Workers& workers, const MaximumArgs& args) {
  clear_maximum(args.maximum);
  for_rows(workers, args.values,
           [&](Index row, Range columns) { raise_maximum(args.maximum, row_of(args.values, row), columns); });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
