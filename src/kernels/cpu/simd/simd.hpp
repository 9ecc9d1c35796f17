#pragma once

// This folder is compiled once for each instruction set, with ZT_SIMD naming the namespace. Only what stands between
// HWY_BEFORE_NAMESPACE and HWY_AFTER_NAMESPACE uses the set, so the copies of shared inline functions run anywhere.

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/cpu/workers.hpp"
#include "kernels/operands.hpp"
#include "support/random.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

/// A kernel. The file with its op's name specialises this, and trusts the arguments, which have been checked.
template <class Args>
void run(Workers& workers, const Args& args);

/// Writes column c of `from` to into + c * stride, as floats. Whole vectors are written, in ascending order, so up to
/// lanes - 1 floats after each column are overwritten.
void transpose(const Matrix& from, float* into, std::int64_t stride);

/// Copies and converts on this thread.
void copy(const Matrix& from, const Matrix& into);

namespace hn = hwy::HWY_NAMESPACE;
using Index = std::int64_t;

inline constexpr hn::ScalableTag<float> floats;
inline constexpr hn::ScalableTag<std::uint32_t> words;
inline constexpr hn::Rebind<hwy::bfloat16_t, hn::ScalableTag<float>> bf16s;
inline constexpr hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> f16s;
using Vec = hn::Vec<hn::ScalableTag<float>>;
using Words = hn::Vec<hn::ScalableTag<std::uint32_t>>;
using Mask = hn::Mask<hn::ScalableTag<float>>;
inline constexpr Index lanes = hn::MaxLanes(floats);
inline constexpr Index cache_line_bytes = 64;

HWY_INLINE Vec all(float value) { return hn::Set(floats, value); }
HWY_INLINE Words all_words(std::uint32_t value) { return hn::Set(words, value); }
HWY_INLINE Vec load(const float* from) { return hn::LoadU(floats, from); }
HWY_INLINE void store(Vec values, float* into) { hn::StoreU(values, floats, into); }
HWY_INLINE float sum_of(Vec values) { return hn::ReduceSum(floats, values); }

/// Asks for a line to be brought as far as the level-2 cache.
HWY_INLINE void fetch_ahead(const void* address) { __builtin_prefetch(address, 0, 2); }

/// The elements that one vector covers: `lanes` of them, but at the end of a row.
struct Span {
  Index first = 0;
  Index count = lanes;

  [[nodiscard]] HWY_INLINE Mask mask() const { return hn::FirstN(floats, static_cast<std::size_t>(count)); }
};

/// Calls body(span) for each vector of `range`. The body is inlined twice, so whole vectors pay nothing for the tail.
template <class Body>
[[gnu::flatten]] HWY_INLINE void for_spans(Range range, const Body& body) {
  Index first = range.begin;
  for (; first + lanes <= range.end; first += lanes) body(Span{first, lanes});
  if (first < range.end) body(Span{first, (range.end - first) % lanes});
}

struct Row;
Vec load_tail(Row row, Span span);
void store_tail(Row row, Span span, Vec values);

/// Elements of any dtype, read and written as floats. A branch on the dtype is always predicted, and costs less than a
/// copy of each kernel for each mix of dtypes would. Lanes past the end of a span read as zero.
struct Row {
  void* data = nullptr;
  DType dtype = DType::f32;

  explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] HWY_INLINE Row from(Index first) const {
    return {data == nullptr ? nullptr : static_cast<std::byte*>(data) + (first * size_of(dtype)), dtype};
  }

  HWY_INLINE Vec operator[](Span span) const {
    if (span.count != lanes) return load_tail(*this, span);
    if (HWY_LIKELY(dtype == DType::f32)) return load(static_cast<float*>(data) + span.first);
    if (dtype == DType::bf16) {
      return hn::PromoteTo(floats, hn::LoadU(bf16s, static_cast<hwy::bfloat16_t*>(data) + span.first));
    }
    const Vec wide = hn::PromoteTo(floats, hn::LoadU(f16s, static_cast<hwy::float16_t*>(data) + span.first));
    if constexpr (lanes >= 8) return wide;
    // Where Highway emulates the conversion, an infinity or a NaN comes out as a number from 2^16 up.
    return hn::IfThenElse(hn::Abs(wide) >= all(0x1p16F), hn::Or(wide, hn::Inf(floats)), wide);
  }

  HWY_INLINE void set(Span span, Vec values) const {
    if (span.count != lanes) {
      store_tail(*this, span, values);
    } else if (HWY_LIKELY(dtype == DType::f32)) {
      store(values, static_cast<float*>(data) + span.first);
    } else if (dtype == DType::bf16) {
      hn::StoreU(hn::DemoteTo(bf16s, values), bf16s, static_cast<hwy::bfloat16_t*>(data) + span.first);
    } else {
      hn::StoreU(hn::DemoteTo(f16s, values), f16s, static_cast<hwy::float16_t*>(data) + span.first);
    }
  }
};

/// An operand that is left out gives a row that is left out.
HWY_INLINE Row row_of(const Matrix& matrix, Index row) {
  return Row{matrix.data, matrix.dtype}.from(row * matrix.stride);
}
HWY_INLINE Row row_of(Elements elements) { return {elements.data, elements.dtype}; }

inline void copy_row(Row from, Row into, Range columns) {
  if (from.dtype == into.dtype) {
    std::memmove(into.from(columns.begin).data, from.from(columns.begin).data,
                 static_cast<std::size_t>(columns.size() * size_of(from.dtype)));
  } else {
    for_spans(columns, [&](Span at) { into.set(at, from[at]); });
  }
}

/// Raises *maximum, if there is one, to the largest magnitude in a row that is still in the cache. Threads may share
/// it.
void raise_maximum(float* maximum, Row row, Range columns);
inline void clear_maximum(float* maximum) {
  if (maximum != nullptr) *maximum = 0;
}

/// Calls work(row, columns) until a matrix's shape is covered. Threads share the rows, or the columns of a few rows.
template <class Work>
void for_rows(Workers& workers, const Matrix& shape, const Work& work) {
  const int parts = workers.parts_for(shape.rows * shape.columns, 1);
  const bool by_rows = shape.rows >= Index{4} * parts;
  workers.run(parts, [&](int part) {
    const Range rows = by_rows ? share_of(shape.rows, part, parts) : Range{0, shape.rows};
    const Range columns = by_rows ? Range{0, shape.columns} : share_of(shape.columns, part, parts, cache_line_bytes);
    for (Index row = rows.begin; row < rows.end; ++row) work(row, columns);
  });
}

/// For code that a GPU's warp runs too.
struct OneLane {
  static constexpr int size = 1;
  static constexpr int lane = 0;

  static float sum(float value) { return value; }
  static float largest(float value) { return value; }
  static void meet() {}
};

/// e^x for x up to 88, to 2e-7 relative. It is 0 where the result would be subnormal, and a NaN stays one.
HWY_INLINE Vec exponential(Vec x) {
  // Beside 1.5 * 2^23 a float's last place is 1, so this rounds, and leaves the biased exponent in the low bits.
  const Vec rounder = all(0x1.8p23F + 127);
  const Vec shifted = hn::MulAdd(x, all(1.44269504F), rounder);
  const Vec whole = shifted - rounder;
  const Vec rest = hn::MulAdd(whole, all(2.12194440e-4F), hn::MulAdd(whole, all(-0.693359375F), x));
  // A minimax polynomial for e^rest on +-ln(2) / 2.
  Vec series = hn::MulAdd(rest, all(0.00829030621F), all(0.0418979761F));
  series = hn::MulAdd(series, rest, all(0.166676366F));
  series = hn::MulAdd(series, rest, all(0.499991492F));
  series = hn::MulAdd(series, rest, all(0.999999707F));
  series = hn::MulAdd(series, rest, all(1));
  const Vec power = hn::BitCast(floats, hn::ShiftLeft<23>(hn::BitCast(words, shifted)));
  return hn::IfThenZeroElse(x < all(-87), series * power);
}

/// dropout_bits, on the low and the high halves of the line keys.
HWY_INLINE Words random_bits(Words key_low, Words key_high, Words column) {
  Words bits = key_low + (column * all_words(0x9e3779b9U));
  bits = ((bits ^ hn::ShiftRight<16>(bits)) * all_words(0x85ebca6bU)) ^ key_high;
  bits = (bits ^ hn::ShiftRight<13>(bits)) * all_words(0xc2b2ae35U);
  return bits ^ hn::ShiftRight<16>(bits);
}

/// Which lanes dropout drops.
HWY_INLINE Mask dropped(Words key_low, Words key_high, Words column, std::uint32_t threshold) {
  return hn::RebindMask(floats, random_bits(key_low, key_high, column) < all_words(threshold));
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
