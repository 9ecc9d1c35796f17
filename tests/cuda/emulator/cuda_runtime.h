#pragma once

// Stands in for CUDA's header of this name, so that a host compiler builds the .cu files as they are.
//
// A launch runs its blocks one after another, each thread as a fiber. A warp runs as far ahead of the others as the
// barriers let it, so a missing barrier gives wrong results every time, in one order of threads or in the other.

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#include "cuda_runtime_api.h"

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's own names.
#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __expf expf
#define rsqrtf(x) (1.0F / sqrtf(x))

struct dim3 {
  unsigned x, y, z;

  constexpr dim3(unsigned along_x = 1, unsigned along_y = 1, unsigned along_z = 1)
      : x(along_x), y(along_y), z(along_z) {}
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

/// Whether blocks, warps and lanes take their turns from last to first.
inline bool backwards = false;
inline std::int64_t wide_accesses = 0;  ///< Of any memory but a block's dynamic shared memory.

/// Fails on a grid that CUDA would refuse, on a barrier or shuffle that not all its threads reach, and on a
/// misaligned 16-byte access.
cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);
void meet_block();
/// Waits for the whole warp, and returns what its 32 lanes gave.
const std::uint64_t* meet_warp(unsigned mask, std::uint64_t value);
void note_wide_access(const void* address);
/// Notes a 16-byte copy, which happens only once its thread waits for it.
void queue_copy(void* into, const void* from);
void finish_copies();

}  // namespace emulator

struct alignas(16) uint4 {
  std::uint32_t x, y, z, w;

  uint4() = default;
  uint4(const uint4& from) : x(from.x), y(from.y), z(from.z), w(from.w) { emulator::note_wide_access(&from); }
  uint4& operator=(const uint4&) = delete;
  ~uint4() = default;
};

inline void __stwb(uint4* into, const uint4& words) {
  emulator::note_wide_access(into);
  std::memcpy(static_cast<void*>(into), static_cast<const void*>(&words), sizeof words);
}

inline void __syncthreads() { emulator::meet_block(); }
inline void __syncwarp() { emulator::meet_warp(0xffffffffU, 0); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  const std::uint64_t* lanes = emulator::meet_warp(mask, bits);
  std::memcpy(&value, &lanes[(threadIdx.x % 32) ^ distance], sizeof value);
  return value;
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const std::uint64_t* lanes = emulator::meet_warp(mask, vote ? 1 : 0);
  unsigned votes = 0;
  for (unsigned lane = 0; lane < 32; ++lane) votes |= static_cast<unsigned>(lanes[lane]) << lane;
  return votes;
}
// NOLINTEND(bugprone-reserved-identifier)

/// As much as the launch asked for.
void* dynamic_shared_memory();
namespace zt::cuda {
inline void fetch_ahead(const void* /*address*/) {}
}  // namespace zt::cuda

enum cudaFuncAttribute : std::uint8_t { cudaFuncAttributeMaxDynamicSharedMemorySize };
template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel /*kernel*/, cudaFuncAttribute /*attribute*/, int /*value*/) {
  return cudaSuccess;
}

template <class... Parameters, class... Values>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Values&... values) {
  return emulator::run_grid(*config, [&] { kernel(values...); });
}
