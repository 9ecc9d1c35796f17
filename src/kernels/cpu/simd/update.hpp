#pragma once

#include "kernels/cpu/simd/simd.hpp"
#include "kernels/ops/update.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

/// Calls body(span, bits) for all of an update's elements, with RandomRounding's bits if the moments are in bf16.
template <class Body>
void for_updated(Workers& workers, Elements gradient, Elements moment, const RandomRounding& rounding,
                 const Body& body) {
  for_rows(workers, as_row(gradient), [&](Index /*row*/, Range range) {
    if (moment.dtype != DType::bf16) return for_spans(range, [&](Span at) { body(at, all_words(0)); });
    const Words key_low = all_words(static_cast<std::uint32_t>(rounding.key));
    const Words key_high = all_words(static_cast<std::uint32_t>(rounding.key >> 32U));
    while (!range.empty()) {
      const Range indices = rounding.run_from(range.begin);
      const Range run{range.begin, range.begin + std::min(range.size(), indices.size())};
      for_spans(run, [&](Span at) {
        const auto index = static_cast<std::uint32_t>(indices.begin + at.first - run.begin);
        body(at, random_bits(key_low, key_high, hn::Iota(words, index)));
      });
      range.begin = run.end;
    }
  });
}

HWY_INLINE void set_moment(Row moment, Span at, Vec values, Words bits) {
  const Words rounded = (hn::BitCast(words, values) + (bits & all_words(0xffffU))) & all_words(0xffff0000U);
  moment.set(at, moment.dtype == DType::bf16 ? hn::BitCast(floats, rounded) : values);
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
