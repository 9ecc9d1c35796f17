#pragma once

// The largest magnitude that a kernel stores, found as it goes.

#include "kernels/cuda/threads.cuh"

namespace zt::cuda {

inline void clear_maximum(const Queue& queue, float* maximum) {
  if (maximum != nullptr) clear(queue, {maximum, DType::f32, 1});
}

/// Without their signs, floats are ordered as their bits are, with NaN on top. Any of a warp's threads may call it.
__device__ __forceinline__ void raise_maximum(float* maximum, const Pack& stored, int count, DType dtype) {
  if (maximum == nullptr) return;
  std::uint32_t bits = 0;
  for_each_element([&](int i) {
    const std::uint32_t own = i < count ? bits_of(stored[i]) & 0x7fffffffU : 0;
    bits = own > bits ? own : bits;
  });
  bits = bits_of(rounded(float_of(bits), dtype));
  auto* const shared = reinterpret_cast<std::uint32_t*>(maximum);
#ifdef __CUDA_ARCH__
  const unsigned lanes = __activemask();
  bits = __reduce_max_sync(lanes, bits);
  // The nearest cache may be behind, but it spares most warps the way to the one address that all of them share.
  if (thread_in_block() % warp_threads == __ffs(static_cast<int>(lanes)) - 1 && bits > __ldca(shared) &&
      bits > __ldcg(shared))
    atomicMax(shared, bits);
#else
  if (bits > *shared) *shared = bits;
#endif
}

__device__ __forceinline__ void store_measured(const Matrix& matrix, Place place, const Pack& pack, float* maximum) {
  store(matrix, place, pack);
  raise_maximum(maximum, pack, place.count, matrix.dtype);
}

}  // namespace zt::cuda
