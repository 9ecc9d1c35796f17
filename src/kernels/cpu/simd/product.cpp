// The matrix product. Both operands are packed into panels, and sums are in fp32.
//
// In training one of the three matrices, a weight or its gradient, comes from main memory and is used for only a few
// hundred tokens, so waiting for it is the cost to hide. A block of the narrower operand stays in the level-2 cache.
// The other streams past it, one panel at a time, and the tiles fetch the next panel and their own output as they work.

#include "kernels/cpu/simd/product.hpp"
#include "kernels/cpu/simd/panels.hpp"
#include "kernels/cpu/simd/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {
namespace {

#ifdef ZT_BF16_UNITS
constexpr bool has_bf16_units = true;
#else
constexpr bool has_bf16_units = false;
#endif

/// The resident block takes most of a level-2 cache: 1 MiB or more beside AVX-512, and often 512 KiB without.
constexpr Index block_floats = (lanes == 16 ? 160 : 108) * Index{1024};
constexpr Index most_steps = 384;
/// A 16-bit output that takes several passes in depth is summed as floats, in blocks of this size, and rounded once.
constexpr Index wide_output_floats = Index{320} * 1024;
constexpr Index wide_output_rows = 512;

/// Walks the cache lines of a block that will be packed next.
struct Lookahead {
  std::uintptr_t row = 0;
  std::uintptr_t offset = 0;
  std::uintptr_t last_offset = 0;
  std::uintptr_t stride = 0;
  Index lines_left = 0;

  Lookahead() = default;
  explicit Lookahead(const Matrix& block)
      : row(reinterpret_cast<std::uintptr_t>(block.data)),
        stride(static_cast<std::uintptr_t>(block.stride * size_of(block.dtype))) {
    const bool rows_align = stride % cache_line_bytes == 0;
    const Index lead = rows_align ? static_cast<Index>(row % cache_line_bytes) : cache_line_bytes - 1;
    const Index lines = ceil_div(lead + (block.columns * size_of(block.dtype)), cache_line_bytes);
    last_offset = static_cast<std::uintptr_t>((lines - 1) * cache_line_bytes);
    lines_left = lines * block.rows;
  }

  HWY_INLINE void fetch_next() {
    fetch_ahead(reinterpret_cast<const void*>(row + offset));  // NOLINT(performance-no-int-to-ptr): may be past the end
    const bool row_ends = offset == last_offset;
    row += row_ends ? stride : 0;
    offset = row_ends ? 0 : offset + cache_line_bytes;
  }
};

/// out = alpha * left x right, added to `out` if `accumulate`, for one pair of panels.
struct TileJob {
  const float* left = nullptr;
  const float* right = nullptr;
  Index steps = 0;
  Row out;
  Index rows = 0;
  Index stride = 0;
  std::ptrdiff_t output_ahead = 0;  ///< The tile fetches what lies so many bytes past its own output.
  float alpha = 1;
  bool accumulate = false;
  Lookahead ahead;
  Index lines_to_fetch = 0;
};

template <bool Pairs>
struct PanelProduct {
  template <Index Rows, Index Vectors>
  struct Kernel {
    static constexpr Index steps_at_once = 4;

    static HWY_NOINLINE void run(TileJob& job) {
      Tile<Rows, Vectors, Pairs> tile;
      const float* left = job.left;
      const float* right = job.right;
      const auto take_round = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (Index step = 0; step < steps_at_once; ++step, left += tile_rows, right += tile_columns) {
          tile.add_product(left, right);
        }
      };
      // Fetches are spread over the loop, since a burst of them would stall on the few buffers for misses.
      Index rounds = job.steps / steps_at_once;
      const Index stride_bytes = job.stride * size_of(job.out.dtype);
      const Index row_bytes = Vectors * lanes * size_of(job.out.dtype);
      const auto* out = static_cast<const std::byte*>(job.out.data) + job.output_ahead;
      for (Index row = std::min(Rows, rounds); row > 0; --row, --rounds, out += stride_bytes) {
        fetch_ahead(out);
        if constexpr (Vectors * lanes > 16) fetch_ahead(out + (row_bytes / 2));
        fetch_ahead(out + row_bytes - 1);
        take_round();
      }
      Lookahead ahead = job.ahead;
      Index fetches = std::min({job.lines_to_fetch, ahead.lines_left, 3 * rounds});
      ahead.lines_left -= fetches;
      for (; fetches > rounds && fetches >= 3; fetches -= 3, --rounds) {
        for (int line = 0; line < 3; ++line) ahead.fetch_next();
        take_round();
      }
      for (; fetches > 0 && rounds > 0; --fetches, --rounds) {
        ahead.fetch_next();
        take_round();
      }
      job.ahead = ahead;
      for (; rounds > 0; --rounds) take_round();
      for (Index step = job.steps % steps_at_once; step > 0; --step, left += tile_rows, right += tile_columns) {
        tile.add_product(left, right);
      }
      if (job.out.dtype == DType::f32) return finish<DType::f32>(tile, job);
      job.out.dtype == DType::bf16 ? finish<DType::bf16>(tile, job) : finish<DType::f16>(tile, job);
    }

    template <DType Dtype>
    static HWY_INLINE void finish(Tile<Rows, Vectors, Pairs>& tile, const TileJob& job) {
      const Row out{job.out.data, Dtype};
      const Index stride = job.stride;
      const Vec alpha = all(job.alpha);
      const bool accumulate = job.accumulate;
      const Index rows = job.rows;
      tile.each([&](Index row, Index column, Vec sum) {
        if (row > Rows - tile_row_unit && row >= rows) return;
        const Span at{(row * stride) + column};
        out.set(at, accumulate ? hn::MulAdd(sum, alpha, out[at]) : sum * alpha);
      });
    }
  };
};

template <bool Pairs>
void multiply_tile(TileJob& job, const Matrix& out) {
  const bool whole = out.columns % lanes == 0;
  HWY_ALIGN float edge[tile_rows * tile_columns];
  const Matrix padded{edge, DType::f32, out.rows, out.columns, tile_columns};
  if (!whole && job.accumulate) copy(out, padded);
  job.out = whole ? Row{out.data, out.dtype} : Row{edge};
  job.rows = out.rows;
  job.stride = whole ? out.stride : tile_columns;
  run_tile<PanelProduct<Pairs>::template Kernel>(out.rows, out.columns, job);
  if (!whole) copy(padded, out);
}

/// The size of the fewest equal pieces of at most about `most` that cover `total`.
Index piece_size(Index total, Index most, Index unit) { return round_up(ceil_div(total, ceil_div(total, most)), unit); }

Index depth_of(const MatmulArgs& args) { return args.transpose_a ? args.a.rows : args.a.columns; }

bool takes_pairs(const MatmulArgs& args) {
  return has_bf16_units && args.a.dtype == DType::bf16 && args.b.dtype == DType::bf16;
}

/// How much of the depth one pass over the output takes.
Index depth_step_of(const MatmulArgs& args) {
  const Index lines = std::min(args.out.rows, args.out.columns);
  const Index steps = std::clamp<Index>(block_floats / lines / 16 * 16, 256, most_steps);
  return piece_size(depth_of(args), takes_pairs(args) ? 2 * steps : steps, 16);
}

/// One thread's product. The output is rounded after each pass.
class Product {
 public:
  static constexpr Index scratch_floats = block_floats + (8 * tile_columns * most_steps);

  Product(const MatmulArgs& args, float* scratch, const Matrix& next)
      : args_(args),
        next_(next),
        rows_stay_(args.out.rows <= args.out.columns),
        resident_{args.a, !args.transpose_a, tile_rows, takes_pairs(args)},
        streamed_{args.b, args.transpose_b, tile_columns, takes_pairs(args)},
        panel_(scratch),
        block_(scratch + (2 * tile_columns * most_steps)) {
    if (!rows_stay_) std::swap(resident_, streamed_);
  }

  void run() {
    const Index depth = depth_of(args_);
    const Index lines = std::min(args_.out.rows, args_.out.columns);
    const Index depth_step = depth_step_of(args_);
    const Index line_step = piece_size(lines, block_floats / (resident_.steps(depth_step) + 4), resident_.panel_lines);
    for (Index line = 0; line < lines; line += line_step) {
      for (Index first = 0; first < depth; first += depth_step) {
        multiply_block({line, std::min(lines, line + line_step)}, {first, std::min(depth, first + depth_step)});
      }
    }
  }

 private:
  void multiply_block(Range block_lines, Range depth) {
    pack(resident_, block_lines, depth, block_);
    const Range all_lines{0, std::max(args_.out.rows, args_.out.columns)};
    const Index width = streamed_.panel_lines;
    TileJob job{.steps = resident_.steps(depth.size()),
                .alpha = args_.alpha,
                .accumulate = args_.accumulate || depth.begin > 0};
    if (next_ && args_.transpose_a)
      job.output_ahead = static_cast<std::byte*>(next_.data) - static_cast<std::byte*>(args_.out.data);
    const bool fetches_next = next_ && !args_.transpose_a;
    if (fetches_next && block_lines.begin == 0 && depth.begin == 0) job.ahead = Lookahead(next_);
    for (Index line = 0; line < all_lines.end; line += width) {
      const Range lines = overlap(all_lines, {line, line + width});
      const Range next = overlap(all_lines, {line + width, line + (2 * width)});
      pack(streamed_, lines, depth, panel_);
      if (!fetches_next) job.ahead = next.empty() ? Lookahead() : Lookahead(streamed_.block(next, depth));
      const Index panels = fetches_next ? ceil_div(all_lines.end - line, width) : 1;
      job.lines_to_fetch = ceil_div(job.ahead.lines_left, panels * ceil_div(block_lines.size(), resident_.panel_lines));
      multiply_panel(job, block_lines, lines, resident_.panel_words(depth.size()));
    }
  }

  void multiply_panel(TileJob& job, Range block_lines, Range streamed_lines, Index panel_words) {
    const Index width = resident_.panel_lines;
    const float* panel = block_;
    for (Index line = block_lines.begin; line < block_lines.end; line += width, panel += panel_words) {
      const Range lines = overlap(block_lines, {line, line + width});
      job.left = rows_stay_ ? panel : panel_;
      job.right = rows_stay_ ? panel_ : panel;
      const Matrix out = rows_stay_ ? args_.out.block(lines, streamed_lines) : args_.out.block(streamed_lines, lines);
      // NOLINTNEXTLINE(misc-redundant-expression): the two are one where the processor has no bf16 units.
      resident_.pairs ? multiply_tile<has_bf16_units>(job, out) : multiply_tile<false>(job, out);
    }
  }

  MatmulArgs args_;
  Matrix next_;
  bool rows_stay_;  ///< Whether `a` is the resident operand.
  Operand resident_;
  Operand streamed_;
  float* panel_;
  float* block_;
};

MatmulArgs part_of(MatmulArgs args, Range rows, Range columns) {
  const Range depth{0, depth_of(args)};
  args.out = args.out.block(rows, columns);
  args.a = Operand{args.a, !args.transpose_a}.block(rows, depth);
  args.b = Operand{args.b, args.transpose_b}.block(columns, depth);
  if (args.bias) args.bias = args.bias.block({0, 1}, columns);
  return args;
}

bool rounds_once_in_place(const MatmulArgs& args) {
  if (args.out.dtype == DType::f32 || depth_of(args) == 0) return true;
  const bool starts_exact = !args.bias || (!args.accumulate && args.bias.dtype == args.out.dtype);
  return starts_exact && depth_step_of(args) >= depth_of(args);
}

void multiply_through_floats(const MatmulArgs& args, float* scratch) {
  const Index row_step = piece_size(args.out.rows, wide_output_rows, 1);
  const Index column_step =
      piece_size(args.out.columns, wide_output_floats / row_step / tile_columns * tile_columns, tile_columns);
  for (Index row = 0; row < args.out.rows; row += row_step) {
    for (Index column = 0; column < args.out.columns; column += column_step) {
      MatmulArgs part = part_of(args, {row, std::min(args.out.rows, row + row_step)},
                                {column, std::min(args.out.columns, column + column_step)});
      const Matrix narrow = part.out;
      // The extra line keeps the rows from sharing cache sets.
      part.out = {scratch + Product::scratch_floats, DType::f32, narrow.rows, narrow.columns, column_step + 16};
      if (args.accumulate) copy(narrow, part.out);
      multiply_in_place(part, scratch);
      copy(part.out, narrow);
    }
  }
}

/// The divisor of `parts` that, as the number of cuts across the rows, leaves each part least to pack.
int row_parts_for(const Matrix& out, int parts) {
  const auto lines = [&](int row_parts) {
    return ceil_div(out.rows, row_parts) + ceil_div(out.columns, parts / row_parts);
  };
  int best = 1;
  for (int row_parts = 2; row_parts <= parts; ++row_parts) {
    if (parts % row_parts == 0 && lines(row_parts) < lines(best)) best = row_parts;
  }
  return best;
}

}  // namespace

Index product_scratch_floats() { return Product::scratch_floats; }

void multiply_in_place(MatmulArgs args, float* scratch, const Matrix& next) {
  const bool has_depth = args.a.rows > 0 && args.a.columns > 0;
  if (args.bias || !has_depth) {
    const Row bias = row_of(args.bias, 0);
    for (Index row = 0; row < args.out.rows; ++row) {
      const Row out = row_of(args.out, row);
      for_spans({0, args.out.columns},
                [&](Span at) { out.set(at, (bias ? bias[at] : all(0)) + (args.accumulate ? out[at] : all(0))); });
    }
    args.accumulate = true;
  }
  const bool next_fits = next.rows * next.columns <= block_floats / 2;
  if (has_depth) Product(args, scratch, next_fits ? next : Matrix{}).run();
}

void multiply_alone(Workers& workers, int part, const MatmulArgs& args, const Matrix& next) {
  if (rounds_once_in_place(args)) return multiply_in_place(args, workers.scratch(part, Product::scratch_floats), next);
  multiply_through_floats(
      args, workers.scratch(part, Product::scratch_floats + wide_output_floats + (16 * wide_output_rows)));
}

template <>
void run(Workers& workers, const MatmulArgs& args) {
  const Index tiles = ceil_div(args.out.rows, tile_rows) * ceil_div(args.out.columns, tile_columns);
  const int parts = workers.parts_for(tiles, depth_of(args) * tile_rows);
  const int row_parts = row_parts_for(args.out, parts);
  workers.run(parts, [&](int part) {
    const Range rows = share_of(args.out.rows, part % row_parts, row_parts, tile_row_unit);
    const Range columns = share_of(args.out.columns, part / row_parts, parts / row_parts, tile_columns);
    if (rows.empty() || columns.empty()) return;
    multiply_alone(workers, part, part_of(args, rows, columns));
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
