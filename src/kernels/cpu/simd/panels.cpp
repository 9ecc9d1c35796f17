#include "kernels/cpu/simd/panels.hpp"

#include "kernels/cpu/simd/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {
namespace {

constexpr Index word_bytes = sizeof(float);

/// Four words from each of the rows 0, 4, 8 and 12, as far as a vector goes.
template <int Block = lanes / 4 - 1>
HWY_INLINE Vec load_quarters(const std::uint8_t* const* rows, Index offset) {
  const auto quarter =
      hn::BitCast(hn::Full128<float>(), hn::LoadU(hn::Full128<std::uint8_t>(), rows[Index{4} * Block] + offset));
  if constexpr (Block == 0) {
    return hn::ResizeBitCast(floats, quarter);
  } else {
    return hn::InsertBlock<Block>(load_quarters<Block - 1>(rows, offset), quarter);
  }
}

/// Transposes the 32-bit words of up to `lanes` rows. Loads do the work across 128-bit blocks, which leaves 4 x 4
/// shuffles within them.
void transpose_words(const Matrix& from, float* into, Index stride) {
  const std::uint8_t* rows[lanes];
  for (Index row = 0; row < lanes; ++row) {
    rows[row] = static_cast<const std::uint8_t*>(row_of(from, std::min(row, from.rows - 1)).data);
  }
  const Index bytes = from.columns * size_of(from.dtype);
  Index offset = 0;
  for (; offset + (4 * word_bytes) <= bytes; offset += 4 * word_bytes, into += 4 * stride) {
    const Vec a = load_quarters(rows, offset);
    const Vec b = load_quarters(rows + 1, offset);
    const Vec c = load_quarters(rows + 2, offset);
    const Vec d = load_quarters(rows + 3, offset);
    const Vec ac_low = hn::InterleaveLower(floats, a, c);
    const Vec bd_low = hn::InterleaveLower(floats, b, d);
    const Vec ac_high = hn::InterleaveUpper(floats, a, c);
    const Vec bd_high = hn::InterleaveUpper(floats, b, d);
    store(hn::InterleaveLower(floats, ac_low, bd_low), into);
    store(hn::InterleaveUpper(floats, ac_low, bd_low), into + stride);
    store(hn::InterleaveLower(floats, ac_high, bd_high), into + (2 * stride));
    store(hn::InterleaveUpper(floats, ac_high, bd_high), into + (3 * stride));
  }
  for (; offset < bytes; offset += word_bytes, into += stride) {
    for (Index row = 0; row < from.rows; ++row) {
      into[row] = 0;
      std::memcpy(into + row, rows[row] + offset, offset + word_bytes <= bytes ? word_bytes : word_bytes / 2);
    }
  }
}

void transpose(const Matrix& from, bool pairs, float* into, Index stride) {
  // The last rows go first, since what they write past their end may be where the first rows of the next column go.
  for (Index row = round_up(from.rows, lanes) - lanes; row >= 0; row -= lanes) {
    const Range rows{row, std::min(row + lanes, from.rows)};
    if (from.dtype == DType::f32 || pairs) {
      transpose_words(from.block(rows, {0, from.columns}), into + row, stride);
      continue;
    }
    constexpr Index run = 128;
    HWY_ALIGN float wide[lanes * run];
    for (Index column = 0; column < from.columns; column += run) {
      const Matrix narrow = from.block(rows, {column, std::min(from.columns, column + run)});
      const Matrix widened{wide, DType::f32, rows.size(), narrow.columns, run};
      copy(narrow, widened);
      transpose_words(widened, into + (column * stride) + row, stride);
    }
  }
}

/// A block whose rows run along the lines, as words.
template <DType Dtype, bool Pairs>
struct Steps {
  Matrix block;

  [[nodiscard]] Index count() const { return Pairs ? ceil_div(block.rows, 2) : block.rows; }

  HWY_INLINE Vec operator()(Index step, Span at) const {
    const auto row = [&](Index index) { return Row{block.data, Dtype}.from(index * block.stride); };
    if constexpr (Pairs) {
      // As a float, a bf16 value is the high half.
      const Vec low = hn::BitCast(floats, hn::ShiftRight<16>(hn::BitCast(words, row(2 * step)[at])));
      return (2 * step) + 1 < block.rows ? hn::Or(low, row((2 * step) + 1)[at]) : low;
    } else {
      return row(step)[at];
    }
  }
};

/// A few rows are read side by side, each of them in order. The first `readable` columns of the rows exist, even past
/// the block, which spares a narrow panel its partial loads.
template <Index Lines, class Source>
void pack_steps(const Source source, Index readable, float* into, Index panel_words) {
  constexpr Index steps_at_once = 8;
  constexpr Index vectors = ceil_div(Lines, lanes);
  for (Index first_step = 0; first_step < source.count(); first_step += steps_at_once) {
    const Index end_step = std::min(source.count(), first_step + steps_at_once);
    float* panel = into;
    for (Index line = 0; line < source.block.columns; line += Lines, panel += panel_words) {
      if (readable - line >= vectors * lanes) {
        for (Index step = first_step; step < end_step; ++step) {
#pragma GCC unroll 4
          for (Index v = 0; v < vectors; ++v)
            store(source(step, Span{line + (v * lanes)}), panel + (step * Lines) + (v * lanes));
        }
        continue;
      }
      for (Index step = first_step; step < end_step; ++step) {
        for_spans({line, std::min(readable, line + Lines)},
                  [&](Span at) { store(source(step, at), panel + (step * Lines) + at.first - line); });
      }
    }
  }
}

template <Index Lines>
void pack_rows(const Matrix& block, bool pairs, Index readable, float* into, Index panel_words) {
  if (pairs) return pack_steps<Lines>(Steps<DType::bf16, true>{block}, readable, into, panel_words);
  if (block.dtype == DType::bf16)
    return pack_steps<Lines>(Steps<DType::bf16, false>{block}, readable, into, panel_words);
  if (block.dtype == DType::f16) return pack_steps<Lines>(Steps<DType::f16, false>{block}, readable, into, panel_words);
  pack_steps<Lines>(Steps<DType::f32, false>{block}, readable, into, panel_words);
}

}  // namespace

void transpose(const Matrix& from, float* into, Index stride) { transpose(from, false, into, stride); }

void pack(const Operand& operand, Range lines, Range depth, float* into) {
  const Index panel_words = operand.panel_words(depth.size());
  const Index width = operand.panel_lines;
  if (operand.lines_are_rows) {
    for (Index line = lines.begin; line < lines.end; line += width, into += panel_words) {
      transpose(operand.block(overlap(lines, {line, line + width}), depth), operand.pairs, into, width);
    }
    return;
  }
  (width == tile_rows ? pack_rows<tile_rows> : pack_rows<tile_columns>)(operand.block(lines, depth), operand.pairs,
                                                                        operand.matrix.columns - lines.begin, into,
                                                                        panel_words);
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
