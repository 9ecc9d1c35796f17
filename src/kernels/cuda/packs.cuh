#pragma once

// A thread works on eight neighbouring elements at a time. The dtype is a run-time value: all threads branch alike on
// it, which costs a memory-bound kernel little and saves compiling each kernel for every mix of dtypes.

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/operands.hpp"
#include "support/half.hpp"

namespace zt::cuda {

inline constexpr int pack_size = 8;

struct Pack {
  float values[pack_size] = {};

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

/// Where a pack is in a matrix. Only its first `count` elements exist; the others load as 0 and are not stored.
struct Place {
  std::int64_t row;
  std::int64_t column;
  int count;
};

/// The pack that starts at `column`, in a run of columns that stops before `end`.
__device__ __forceinline__ Place place_at(std::int64_t row, std::int64_t column, std::int64_t end) {
  return {row, column, end - column < pack_size ? static_cast<int>(end - column) : pack_size};
}

/// The same columns of another row.
__device__ __forceinline__ Place in_row(std::int64_t row, Place place) { return {row, place.column, place.count}; }

__device__ __forceinline__ float widen(std::uint16_t bits, DType dtype) {
  if (dtype == DType::bf16) return from_bf16(bits);
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  return from_f16(bits);
#endif
}

__device__ __forceinline__ std::uint16_t narrow(float value, DType dtype) {
#ifdef __CUDA_ARCH__
  std::uint16_t bits;
  if (dtype == DType::bf16) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  } else {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  }
  return bits;
#else
  return dtype == DType::bf16 ? to_bf16(value) : to_f16(value);
#endif
}

/// What storing the value as `dtype` and loading it again would give.
__device__ __forceinline__ float rounded(float value, DType dtype) {
  return dtype == DType::f32 ? value : widen(narrow(value, dtype), dtype);
}

/// Whether a pack can be moved 16 bytes at a time.
__device__ __forceinline__ bool is_whole(const void* address, int count) {
  return count == pack_size && reinterpret_cast<std::uintptr_t>(address) % sizeof(uint4) == 0;
}

/// Copies a pack's elements from memory to registers.
template <class T>
__device__ __forceinline__ void read(const T* from, int count, T (&into)[pack_size]) {
  constexpr int per_access = sizeof(uint4) / sizeof(T);
  if (is_whole(from, count)) {
#pragma unroll
    for (int i = 0; i < pack_size; i += per_access) {
      const uint4 words = *reinterpret_cast<const uint4*>(from + i);
      memcpy(&into[i], static_cast<const void*>(&words), sizeof words);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < pack_size; ++i) into[i] = i < count ? from[i] : T{};
}

/// Copies a pack's elements from registers to memory.
template <class T>
__device__ __forceinline__ void write(const T (&from)[pack_size], int count, T* into) {
  constexpr int per_access = sizeof(uint4) / sizeof(T);
  if (is_whole(into, count)) {
#pragma unroll
    for (int i = 0; i < pack_size; i += per_access) {
      uint4 words;
      memcpy(static_cast<void*>(&words), &from[i], sizeof words);
      // The intrinsic is a plain store that the compiler cannot merge with the ragged path's and split.
      __stwb(reinterpret_cast<uint4*>(into + i), words);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < pack_size; ++i) {
    if (i < count) into[i] = from[i];
  }
}

__device__ __forceinline__ Pack load(const Matrix& matrix, Place place) {
  const std::int64_t first = (place.row * matrix.stride) + place.column;
  Pack pack;
  if (matrix.dtype == DType::f32) {
    read(static_cast<const float*>(matrix.data) + first, place.count, pack.values);
    return pack;
  }
  std::uint16_t bits[pack_size];
  read(static_cast<const std::uint16_t*>(matrix.data) + first, place.count, bits);
#pragma unroll
  for (int i = 0; i < pack_size; ++i) pack[i] = widen(bits[i], matrix.dtype);
  return pack;
}

/// Zeros if the operand is left out.
__device__ __forceinline__ Pack load_optional(const Matrix& matrix, Place place) {
  return matrix ? load(matrix, place) : Pack{};
}

__device__ __forceinline__ void store(const Matrix& matrix, Place place, const Pack& pack) {
  const std::int64_t first = (place.row * matrix.stride) + place.column;
  if (matrix.dtype == DType::f32) {
    write(pack.values, place.count, static_cast<float*>(matrix.data) + first);
    return;
  }
  std::uint16_t bits[pack_size];
#pragma unroll
  for (int i = 0; i < pack_size; ++i) bits[i] = narrow(pack[i], matrix.dtype);
  write(bits, place.count, static_cast<std::uint16_t*>(matrix.data) + first);
}

/// Calls body(i) for each element of a pack, unrolled so that packs stay in registers.
template <class Body>
__device__ __forceinline__ void for_each_element(Body body) {
#pragma unroll
  for (int i = 0; i < pack_size; ++i) body(i);
}

__device__ __forceinline__ void operator+=(Pack& sum, const Pack& term) {
  for_each_element([&](int i) { sum[i] += term[i]; });
}

/// Stores the pack, or its sum with what is there.
__device__ __forceinline__ void store_or_add(const Matrix& matrix, Place place, Pack pack, bool accumulate) {
  if (accumulate) pack += load(matrix, place);
  store(matrix, place, pack);
}

}  // namespace zt::cuda
