#include "kernels/cuda/sums.cuh"
#include "kernels/ops/column_sum.hpp"

namespace zt::cuda {
namespace {

/// A block of sum_columns reads a strip of this many packs, from `strip_rows` rows at a time.
constexpr int strip_packs = 4;
constexpr int strip_columns = strip_packs * pack_size;
constexpr int strip_rows = block_threads / strip_packs;
/// Up to this many rows, one block sums a whole strip.
constexpr std::int64_t rows_in_part = 16 * strip_rows;

/// Row y of `out` receives the sum of the rows that are dealt to the blocks with blockIdx.y == y.
ZT_KERNEL sum_columns(const __grid_constant__ ColumnSumArgs args) {
  __shared__ float of_warp[block_warps][strip_packs][pack_size];
  const int thread = thread_in_block();
  const int pack = thread % strip_packs;
  const std::int64_t column = (static_cast<std::int64_t>(blockIdx.x) * strip_columns) + (pack * pack_size);
  const bool inside = column < args.in.columns;
  Pack sum;
  for (std::int64_t row = (blockIdx.y * strip_rows) + (thread / strip_packs); inside && row < args.in.rows;
       row += gridDim.y * strip_rows) {
    sum += load(args.in, place_at(row, column, args.in.columns));
  }
  for (int distance = strip_packs; distance < warp_threads; distance *= 2) {
    for_each_element([&](int i) { sum[i] += __shfl_xor_sync(whole_warp, sum[i], distance); });
  }
  if (thread % warp_threads < strip_packs) {
    for_each_element([&](int i) { of_warp[thread / warp_threads][pack][i] = sum[i]; });
  }
  __syncthreads();
  if (thread >= strip_packs || !inside) return;
  for (int warp = 1; warp < block_warps; ++warp) for_each_element([&](int i) { sum[i] += of_warp[warp][pack][i]; });
  store_or_add(args.out, place_at(blockIdx.y, column, args.in.columns), sum, args.accumulate);
}

}  // namespace

template <>
void run(const Queue& queue, const ColumnSumArgs& args) {
  const std::int64_t columns = args.in.columns;
  const std::int64_t strips = ceil_div(columns, strip_columns);
  if (strips == 0) return;
  const std::int64_t stride = round_up(columns, pack_size);
  const std::int64_t parts =
      std::min({ceil_div(args.in.rows, rows_in_part), most_partial_sums, queue.workspace.count / stride});
  if (parts <= 1) return launch(queue, {strips}, sum_columns, args);
  const Matrix partial_sums{queue.workspace.data, DType::f32, parts, columns, stride};
  launch(queue, {strips, parts}, sum_columns, ColumnSumArgs{partial_sums, args.in, false});
  launch(queue, {strips}, sum_columns, ColumnSumArgs{args.out, partial_sums, args.accumulate});
}

}  // namespace zt::cuda
