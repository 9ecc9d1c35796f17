// Sums over many blocks take two launches: each block leaves a partial sum in the workspace, and a second kernel adds
// those in a fixed order.

#include <cuda_pipeline_primitives.h>

#include <algorithm>
#include <cfloat>

#include "kernels/cuda/threads.cuh"

namespace zt::cuda {
namespace {

/// Enough blocks to fill any GPU, and few enough that one block adds their sums quickly.
constexpr std::int64_t most_partial_sums = 1024;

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

ZT_KERNEL add_partial_sums(const double* partial_sums, int count, double* total) {
  double sum = 0;
  for (int i = thread_in_block(); i < count; i += block_threads) sum += partial_sums[i];
  sum = reduce_block(sum, Sum{});
  if (thread_in_block() == 0) *total += sum;
}

ZT_KERNEL sum_squares(const __grid_constant__ Matrix values, double* partial_sums) {
  const std::int64_t step = static_cast<std::int64_t>(gridDim.x) * block_threads * pack_size;
  double sum = 0;
  for (std::int64_t column = thread_in_grid() * pack_size; column < values.columns; column += step) {
    const Pack pack = load(values, place_at(0, column, values.columns));
    float of_pack = 0;
    for_each_element([&](int i) { of_pack += pack[i] * pack[i]; });
    sum += of_pack;
  }
  sum = reduce_block(sum, Sum{});
  if (thread_in_block() == 0) partial_sums[blockIdx.x] = sum;
}

/// Calls body(place) for this thread's share of some columns of a row that its block has to itself.
template <class Body>
__device__ __forceinline__ void for_own_packs(std::int64_t row, Range columns, Body body) {
  for (std::int64_t column = columns.begin + (thread_in_block() * pack_size); column < columns.end;
       column += static_cast<std::int64_t>(blockDim.x) * pack_size) {
    body(place_at(row, column, columns.end));
  }
}

/// A row of logits, read from the GPU's memory once. Its first `held.columns` are kept in shared memory, where each
/// thread touches only its own packs. The rest, if there is any, is small enough to come back from the level-2 cache.
struct LogitsRow {
  const Matrix& logits;
  std::int64_t row;
  Matrix held;

  /// Starts the copies, which take no registers, so all of them are in flight at once.
  __device__ void fetch() const {
    const std::int64_t width = size_of(logits.dtype);
    for_own_packs(row, {0, held.columns}, [&](Place place) {
      const char* from = static_cast<const char*>(logits.data) + (((row * logits.stride) + place.column) * width);
      if (!is_whole(from, place.count)) return store(held, in_row(0, place), load(logits, place));
      for (std::int64_t byte = 0; byte < pack_size * width; byte += sizeof(uint4)) {
        __pipeline_memcpy_async(static_cast<char*>(held.data) + (place.column * width) + byte, from + byte,
                                sizeof(uint4));
      }
    });
    __pipeline_commit();
  }

  /// Calls body(place, pack) for this thread's share.
  template <class Body>
  __device__ __forceinline__ void each(Body body) const {
    for_own_packs(row, {held.columns, logits.columns}, [&](Place place) { body(place, load(logits, place)); });
    __pipeline_wait_prior(0);
    for_own_packs(row, {0, held.columns}, [&](Place place) { body(place, load(held, in_row(0, place))); });
  }
};

/// The softmax of x is exp(x - peak) / sum.
struct Softmax {
  float peak;
  float sum;
};

/// The fast exponential is good to 2 + 1.2 |x| units in the last place: its error grows only where the result vanishes.
__device__ __forceinline__ Softmax softmax_of(const LogitsRow& row) {
  Softmax own{-FLT_MAX, 0};  // Finite, so that a logit of minus infinity gives 0 and not NaN.
  row.each([&](Place place, const Pack& pack) {
    float peak = own.peak;
    for_each_element([&](int i) { peak = i < place.count ? fmaxf(peak, pack[i]) : peak; });
    own = {peak, own.sum * __expf(own.peak - peak)};
    for_each_element([&](int i) { own.sum += i < place.count ? __expf(pack[i] - peak) : 0.0F; });
  });
  const float peak = reduce_block(own.peak, Max{}, -FLT_MAX);
  return {peak, reduce_block(own.sum * __expf(own.peak - peak), Sum{})};
}

struct LossArgs : CrossEntropyArgs {
  std::int64_t held_columns;
};

/// A block takes one row at a time.
ZT_KERNEL_OF(most_block_threads) sum_cross_entropy(const __grid_constant__ LossArgs args, double* partial_sums) {
  const Matrix& logits = args.logits;
  double loss = 0;
  for (std::int64_t index = blockIdx.x; index < logits.rows; index += gridDim.x) {
    const std::int32_t label = args.labels[index];
    if (label < 0) {
      if (args.gradient_scale != nullptr) {
        for_own_packs(index, {0, logits.columns}, [&](Place place) { store(logits, place, Pack{}); });
      }
      continue;
    }
    const LogitsRow row{logits, index, {dynamic_shared_memory(), logits.dtype, 1, args.held_columns, 0}};
    row.fetch();
    // Read before the barriers in softmax_of, after which another thread may overwrite it.
    const float label_logit = load(logits, {index, label, 1})[0];
    const Softmax softmax = softmax_of(row);
    loss += logf(softmax.sum) + (softmax.peak - label_logit);
    if (args.gradient_scale == nullptr) continue;
    const float scale = *args.gradient_scale;
    const float share = 1 / softmax.sum;
    row.each([&](Place place, Pack pack) {
      const auto at_label = static_cast<int>(label - place.column);
      for_each_element(
          [&](int i) { pack[i] = scale * ((__expf(pack[i] - softmax.peak) * share) - (i == at_label ? 1.0F : 0.0F)); });
      store(logits, place, pack);
    });
  }
  if (thread_in_block() == 0) partial_sums[blockIdx.x] = loss;
}

/// Adds to *total what the kernel's blocks, which are at most the grid's, leave in their partial sums.
template <class Args>
void add_over_blocks(const Queue& queue, Grid grid, void (*kernel)(Args, double*), const Args& args, double* total) {
  const std::int64_t room = queue.workspace.bytes() / size_of(DType::f64);
  grid.x = std::min({grid.x, most_partial_sums, room});
  auto* const partial_sums = static_cast<double*>(queue.workspace.data);
  launch(queue, grid, kernel, args, partial_sums);
  launch(queue, {}, add_partial_sums, partial_sums, static_cast<int>(grid.x), total);
}

}  // namespace

void column_sum(const Queue& queue, const ColumnSumArgs& args) {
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

void cross_entropy(const Queue& queue, const CrossEntropyArgs& args) {
  // The reductions have a little shared memory of their own.
  constexpr std::int64_t reserved_bytes = 1024;
  constexpr std::int64_t least_packs_per_thread = 4;
  const Matrix& logits = args.logits;
  const std::int64_t width = size_of(logits.dtype);
  const std::int64_t held =
      std::min(logits.columns, (queue.shared_bytes - reserved_bytes) / (pack_size * width) * pack_size);
  const std::int64_t threads = round_up(ceil_div(logits.columns, least_packs_per_thread * pack_size), warp_threads);
  const Grid grid{.x = logits.rows,
                  .threads = static_cast<int>(std::min<std::int64_t>(threads, most_block_threads)),
                  .shared_bytes = held * width};
  add_over_blocks(queue, grid, sum_cross_entropy, LossArgs{args, held}, args.loss_sum);
}

void add_squares(const Queue& queue, Elements values, double* total) {
  add_over_blocks(queue, {ceil_div(values.count, block_threads * pack_size)}, sum_squares, as_row(values), total);
}

}  // namespace zt::cuda
