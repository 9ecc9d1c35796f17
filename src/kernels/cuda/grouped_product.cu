// All experts' products in one launch, from bounds that only the device knows. A block makes one tile of 128 x 128, and
// fetches the next slices of both operands while it multiplies the last. 16 bits go through the tensor cores.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline_primitives.h>
#include <mma.h>

#include <type_traits>

#include "kernels/cuda/threads.cuh"
#include "kernels/ops/grouped_product.hpp"

namespace zt::cuda {
namespace {

namespace wmma = nvcuda::wmma;

constexpr int tile = 128;
constexpr int fragment = 16;
constexpr int slice_bytes = 10240;

/// `tile` lines of an operand, over some steps of the depth, in shared memory. They lie as in the GPU's memory, which
/// is line by line if `AlongDepth`. The padding spreads a fragment's rows over the banks.
template <class T, bool AlongDepth>
struct Slice {
  static constexpr int per_copy = sizeof(uint4) / sizeof(T);
  static constexpr int steps = 4 * per_copy;
  static constexpr int rows = AlongDepth ? tile : steps;
  static constexpr int columns = AlongDepth ? steps : tile;
  static constexpr int stride = columns + per_copy;
  static_assert(rows * stride * sizeof(T) <= slice_bytes);
  T* data;

  [[nodiscard]] __device__ __forceinline__ const T* at(int line, int step) const {
    return data + (AlongDepth ? (line * stride) + step : (step * stride) + line);
  }

  /// Starts the copies. What lies outside the matrix becomes zero.
  __device__ __forceinline__ void fetch(const Matrix& from, std::int64_t first_line, std::int64_t first_step) const {
    using Bits = std::conditional_t<sizeof(T) == 2, std::uint16_t, std::uint32_t>;
#pragma unroll
    for (int round = 0; round < rows * columns / (block_threads * per_copy); ++round) {
      const int index = ((round * block_threads) + thread_in_block()) * per_copy;
      const std::int64_t row = (AlongDepth ? first_line : first_step) + (index / columns);
      const std::int64_t column = (AlongDepth ? first_step : first_line) + (index % columns);
      const Bits* const source = static_cast<const Bits*>(from.data) + (row * from.stride) + column;
      Bits* const target = reinterpret_cast<Bits*>(data) + (index / columns * stride) + (index % columns);
      const std::int64_t inside = row < from.rows ? from.columns - column : 0;
      if (inside >= per_copy && reinterpret_cast<std::uintptr_t>(source) % sizeof(uint4) == 0) {
        __pipeline_memcpy_async(target, source, sizeof(uint4));
        continue;
      }
#pragma unroll
      for (int i = 0; i < per_copy; ++i) target[i] = i < inside ? source[i] : Bits{0};
    }
  }
};

__device__ __forceinline__ void deliver(const MatmulArgs& product, std::int64_t row, std::int64_t column, Pack sums) {
  if (row >= product.out.rows || column >= product.out.columns) return;
  for_each_element([&](int i) { sums[i] *= product.alpha; });
  store_or_add(product.out, place_at(row, column, product.out.columns), sums, product.accumulate);
}

/// Each warp has 2 x 4 fragments of the tile.
template <class T>
struct Sums {
  wmma::fragment<wmma::accumulator, fragment, fragment, fragment, float> sums[2][4];
  int first_row = thread_in_block() / warp_threads % 4 * 2 * fragment;
  int first_column = thread_in_block() / warp_threads / 4 * 4 * fragment;

  __device__ __forceinline__ Sums() {
#pragma unroll
    for (int i = 0; i < 8; ++i) wmma::fill_fragment(sums[i / 4][i % 4], 0.0F);
  }

  template <bool LeftAlong, bool RightAlong>
  __device__ __forceinline__ void add(Slice<T, LeftAlong> left, Slice<T, RightAlong> right) {
    wmma::fragment<wmma::matrix_a, fragment, fragment, fragment, T,
                   std::conditional_t<LeftAlong, wmma::row_major, wmma::col_major>>
        a[2];
    wmma::fragment<wmma::matrix_b, fragment, fragment, fragment, T,
                   std::conditional_t<RightAlong, wmma::col_major, wmma::row_major>>
        b;
#pragma unroll
    for (int step = 0; step < left.steps; step += fragment) {
#pragma unroll
      for (int i = 0; i < 2; ++i) wmma::load_matrix_sync(a[i], left.at(first_row + (i * fragment), step), left.stride);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        wmma::load_matrix_sync(b, right.at(first_column + (j * fragment), step), right.stride);
#pragma unroll
        for (int i = 0; i < 2; ++i) wmma::mma_sync(sums[i][j], a[i], b, sums[i][j]);
      }
    }
  }

  /// Which lane holds which element is not documented, so each fragment passes through shared memory.
  __device__ __forceinline__ void store(const MatmulArgs& product, std::int64_t row, std::int64_t column,
                                        float* shared) const {
    const int lane = thread_in_block() % warp_threads;
    float* const own = shared + (thread_in_block() / warp_threads * fragment * fragment);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      wmma::store_matrix_sync(own, sums[i / 4][i % 4], fragment, wmma::mem_row_major);
      __syncwarp();
      Pack pack;
      for_each_element([&](int j) { pack[j] = own[(lane * pack_size) + j]; });
      __syncwarp();
      deliver(product, row + first_row + (i / 4 * fragment) + (lane / 2),
              column + first_column + (i % 4 * fragment) + (lane % 2 * pack_size), pack);
    }
  }
};

/// Each thread has 8 x 8 elements of the tile.
template <>
struct Sums<float> {
  Pack sums[pack_size];
  int first_row = thread_in_block() % fragment;
  int first_column = thread_in_block() / fragment * pack_size;

  template <class Left, class Right>
  __device__ __forceinline__ void add(Left left, Right right) {
#pragma unroll 2
    for (int step = 0; step < Left::steps; ++step) {
      Pack b;
      for_each_element([&](int j) { b[j] = *right.at(first_column + j, step); });
      for_each_element([&](int i) {
        const float a = *left.at(first_row + (i * fragment), step);
        for_each_element([&](int j) { sums[i][j] += a * b[j]; });
      });
    }
  }

  __device__ __forceinline__ void store(const MatmulArgs& product, std::int64_t row, std::int64_t column,
                                        float* /*shared*/) const {
    for_each_element(
        [&](int i) { deliver(product, row + first_row + (i * fragment), column + first_column, sums[i]); });
  }
};

/// blockIdx.x counts tiles across the result. For a gradient, y counts them down it, and z the experts. Otherwise y and
/// z together count the tiles of all experts' rows, and the blocks beyond those have nothing to do.
template <class T, bool TransposeA, bool TransposeB>
ZT_KERNEL multiply_groups(const __grid_constant__ GroupedProductArgs args) {
  const Assignments& all = args.assignments;
  int expert = static_cast<int>(blockIdx.z);
  std::int64_t row = static_cast<std::int64_t>(blockIdx.y) * tile;
  if constexpr (!TransposeA) {
    row += static_cast<std::int64_t>(blockIdx.z) * gridDim.y * tile;
    if (all.rows() == 0) return;
    for (expert = 0; expert < all.experts && row >= all.rows_of(expert).size(); ++expert)
      row -= round_up(all.rows_of(expert).size(), tile);
    if (expert == all.experts) return;
  }
  const MatmulArgs product = args.of(expert, all.rows_of(expert));
  const std::int64_t depth = TransposeA ? product.a.rows : product.a.columns;
  if (depth == 0 && args.accumulate) return;
  const std::int64_t column = static_cast<std::int64_t>(blockIdx.x) * tile;

  __shared__ __align__(128) unsigned char shared[4 * slice_bytes];
  using Left = Slice<T, !TransposeA>;
  using Right = Slice<T, TransposeB>;
  const auto left = [&](std::int64_t step) {
    return Left{reinterpret_cast<T*>(shared + (step / Left::steps % 2 * slice_bytes))};
  };
  const auto right = [&](std::int64_t step) {
    return Right{reinterpret_cast<T*>(shared + ((2 + (step / Left::steps % 2)) * slice_bytes))};
  };
  const auto fetch = [&](std::int64_t step) {
    if (step >= depth) return;
    left(step).fetch(product.a, row, step);
    right(step).fetch(product.b, column, step);
    __pipeline_commit();
  };
  Sums<T> sums;
  fetch(0);
  for (std::int64_t step = 0; step < depth; step += Left::steps) {
    __pipeline_wait_prior(0);
    __syncthreads();
    fetch(step + Left::steps);
    sums.add(left(step), right(step));
  }
  __syncthreads();
  sums.store(product, row, column, reinterpret_cast<float*>(shared));
}

template <class T>
void multiply_as(const Queue& queue, const GroupedProductArgs& args) {
  constexpr std::int64_t most_along_y = 32768;
  const std::int64_t experts = args.assignments.experts;
  const std::int64_t across = ceil_div(args.out.columns, tile);
  if (args.transpose_a)
    return launch(queue, {across, ceil_div(args.out.rows / experts, tile), experts}, multiply_groups<T, true, false>,
                  args);
  const std::int64_t down = (args.out.rows / tile) + experts;
  const std::int64_t layers = ceil_div(down, most_along_y);
  launch(queue, {across, ceil_div(down, layers), layers},
         args.transpose_b ? multiply_groups<T, false, true> : multiply_groups<T, false, false>, args);
}

}  // namespace

template <>
void run(const Queue& queue, const GroupedProductArgs& args) {
  if (args.a.dtype == DType::f32) return multiply_as<float>(queue, args);
  args.a.dtype == DType::bf16 ? multiply_as<__nv_bfloat16>(queue, args) : multiply_as<__half>(queue, args);
}

}  // namespace zt::cuda
