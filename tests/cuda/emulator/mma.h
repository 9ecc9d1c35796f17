#pragma once

// Stands in for CUDA's header of this name, for tiles of 16 x 16 x 16. It holds callers to the documented alignment. A
// lane keeps half a column of the sums, which no caller may rely on.

#include <cstdlib>
#include <type_traits>

#include "cuda_runtime.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t : std::uint8_t { mem_row_major };

template <class Use, int M, int N, int K, class T, class Layout = void>
struct fragment {
  float values[8][16];  ///< Of a: the lane's 8 rows. Of b: its column, in the first. Of sums: its 8, in the first.
};

inline unsigned own_row() { return threadIdx.x % 32 / 16 * 8; }
inline unsigned own_column() { return threadIdx.x % 16; }

template <class T>
void require_aligned(const T* memory, unsigned stride) {
  if (reinterpret_cast<std::uintptr_t>(memory) % 32 != 0 || stride * sizeof(T) % 16 != 0) std::abort();
}

template <class Sums>
void fill_fragment(Sums& sums, float value) {
  for (float& sum : sums.values[0]) sum = value;
}

template <class Use, class T, class Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Layout>& into, const T* memory, unsigned stride) {
  require_aligned(memory, stride);
  const auto at = [&](unsigned row, unsigned column) {
    return static_cast<float>(
        memory[std::is_same_v<Layout, row_major> ? (row * stride) + column : (column * stride) + row]);
  };
  for (unsigned step = 0; step < 16; ++step) {
    if constexpr (std::is_same_v<Use, matrix_b>) into.values[0][step] = at(step, own_column());
    for (unsigned row = 0; row < 8 && std::is_same_v<Use, matrix_a>; ++row)
      into.values[row][step] = at(own_row() + row, step);
  }
}

template <class Sums, class A, class B>
void mma_sync(Sums& result, const A& a, const B& b, const Sums& before) {
  for (unsigned row = 0; row < 8; ++row) {
    float sum = before.values[0][row];
    for (unsigned step = 0; step < 16; ++step) sum += a.values[row][step] * b.values[0][step];
    result.values[0][row] = sum;
  }
}

template <class Sums>
void store_matrix_sync(float* memory, const Sums& sums, unsigned stride, layout_t /*row_major*/) {
  require_aligned(memory, stride);
  for (unsigned row = 0; row < 8; ++row) memory[((own_row() + row) * stride) + own_column()] = sums.values[0][row];
}

}  // namespace nvcuda::wmma
