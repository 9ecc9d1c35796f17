#pragma once

// Launches, and reductions across threads. Blocks have one dimension, and as a rule `block_threads`.

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/cuda/cuda_kernels.hpp"
#include "kernels/cuda/packs.cuh"

/// Opens the definition of a kernel whose blocks have at most so many threads.
#define ZT_KERNEL_OF(threads) __global__ void __launch_bounds__(threads)
#define ZT_KERNEL ZT_KERNEL_OF(block_threads)

namespace zt::cuda {

inline constexpr int warp_threads = 32;
inline constexpr int block_threads = 256;
inline constexpr int most_block_threads = 1024;
inline constexpr int block_warps = block_threads / warp_threads;
inline constexpr unsigned whole_warp = 0xffffffffU;

struct Grid {
  std::int64_t x = 1;
  std::int64_t y = 1;
  std::int64_t z = 1;
  int threads = block_threads;
  std::int64_t shared_bytes = 0;  ///< For dynamic_shared_memory().
};

/// Queues a kernel, unless the grid is empty.
template <class... Parameters, class... Values>
void launch(const Queue& queue, Grid grid, void (*kernel)(Parameters...), const Values&... values) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y), static_cast<unsigned>(grid.z));
  config.blockDim = dim3(static_cast<unsigned>(grid.threads));
  config.dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes);
  if (grid.shared_bytes > 0) {
    require_success(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(grid.shared_bytes)),
        "give a kernel its shared memory");
  }
  config.stream = queue.stream;
  require_success(cudaLaunchKernelEx(&config, kernel, values...), "launch a kernel");
}

inline void clear(const Queue& queue, Elements values) {
  if (values.count == 0) return;
  require_success(cudaMemsetAsync(values.data, 0, values.bytes(), queue.stream), "clear memory");
}

__device__ __forceinline__ int thread_in_block() { return static_cast<int>(threadIdx.x); }

__device__ __forceinline__ std::int64_t thread_in_grid() {
  return (static_cast<std::int64_t>(blockIdx.x) * block_threads) + threadIdx.x;
}

#ifdef __CUDACC__
__device__ __forceinline__ void* dynamic_shared_memory() {
  extern __shared__ uint4 memory[];
  return memory;
}

/// Asks for a line to be brought as far as the level-2 cache.
__device__ __forceinline__ void fetch_ahead(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
#endif

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Reduces over each aligned group of `lanes` threads, a power of two, and gives all of them the result.
/// The whole warp must call it.
template <class T, class Op>
__device__ __forceinline__ T reduce_lanes(T value, int lanes, Op op) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = op(value, __shfl_xor_sync(whole_warp, value, distance));
  }
  return value;
}

/// Gives every thread of the block, which is of whole warps, the result. It is also a barrier.
template <class T, class Op>
__device__ __forceinline__ T reduce_block(T value, Op op, T neutral = {}) {
  __shared__ T of_warp[most_block_threads / warp_threads];
  const int lane = thread_in_block() % warp_threads;
  value = reduce_lanes(value, warp_threads, op);
  __syncthreads();  // Others may still be reading the last call's values.
  if (lane == 0) of_warp[thread_in_block() / warp_threads] = value;
  __syncthreads();
  return reduce_lanes(lane * warp_threads < static_cast<int>(blockDim.x) ? of_warp[lane] : neutral, warp_threads, op);
}

/// The threads of a warp, as they share out one row.
struct Warp {
  static constexpr int size = warp_threads;
  int lane = thread_in_block() % warp_threads;

  [[nodiscard]] __device__ __forceinline__ float sum(float value) const { return reduce_lanes(value, size, Sum{}); }
  [[nodiscard]] __device__ __forceinline__ float largest(float value) const { return reduce_lanes(value, size, Max{}); }
  __device__ __forceinline__ void meet() const { __syncwarp(); }
  /// Calls body(place) for this lane's packs of some columns.
  template <class Body>
  __device__ __forceinline__ void for_packs(std::int64_t row, Range columns, Body body) const {
    for (std::int64_t column = columns.begin + (lane * pack_size); column < columns.end; column += size * pack_size)
      body(place_at(row, column, columns.end));
  }
};

template <class Body>
ZT_KERNEL warp_kernel(std::int64_t rows, const __grid_constant__ Body body) {
  const std::int64_t row = thread_in_grid() / warp_threads;
  if (row < rows) body(Warp{}, row);
}

/// Calls body(warp, row) for each row, each in a warp of its own.
template <class Body>
void for_each_row(const Queue& queue, std::int64_t rows, const Body& body) {
  launch(queue, {ceil_div(rows, block_warps)}, warp_kernel<Body>, rows, body);
}

template <class Body>
ZT_KERNEL pack_kernel(std::int64_t rows, std::int64_t columns, const __grid_constant__ Body body) {
  const std::int64_t packs_in_row = ceil_div(columns, pack_size);
  const std::int64_t row = thread_in_grid() / packs_in_row;
  if (row < rows) body(place_at(row, (thread_in_grid() - (row * packs_in_row)) * pack_size, columns));
}

/// Calls body(place) for each pack of a rows x columns matrix, each in a thread of its own. A body that loads
/// all its inputs before it stores may work in place.
template <class Body>
void for_each_pack(const Queue& queue, std::int64_t rows, std::int64_t columns, const Body& body) {
  launch(queue, {ceil_div(rows * ceil_div(columns, pack_size), block_threads)}, pack_kernel<Body>, rows, columns, body);
}

}  // namespace zt::cuda
