#pragma once

#include "kernels/cpu/simd/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

/// The largest tile fills three quarters of the registers: 32 with AVX-512, and otherwise 16.
inline constexpr Index tile_rows = lanes == 16 ? 12 : 6;
inline constexpr Index tile_vectors = 2;
inline constexpr Index tile_columns = tile_vectors * lanes;
/// The tiles at an edge have one or two thirds of the rows.
inline constexpr Index tile_row_unit = tile_rows / 3;

/// sum += a * b. With `Pairs`, each lane of a and b holds two bf16 values, and both products are added, in fp32.
template <bool Pairs>
HWY_INLINE void add_product_to(Vec& sum, Vec a, Vec b) {
  // Left to choose the instruction's form, the compiler moves a tile's sums from register to register, and spills some.
  if constexpr (Pairs && HWY_TARGET == HWY_AVX3_ZEN4) {  // NOLINT(bugprone-branch-clone): it does not read asm.
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  } else if constexpr (Pairs) {
    const hn::Repartition<hwy::bfloat16_t, hn::ScalableTag<float>> halves;
    sum += hn::WidenMulPairwiseAdd(floats, hn::BitCast(halves, a), hn::BitCast(halves, b));
  } else if constexpr (HWY_ARCH_X86 && lanes >= 8) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  } else {
    sum = hn::MulAdd(a, b, sum);
  }
}

/// A piece of a matrix product that stays in registers. Its loops must be unrolled for that.
template <Index Rows, Index Vectors, bool Pairs = false>
struct Tile {
  Vec sums[Rows][Vectors];

  HWY_INLINE Tile() {
    each([](Index /*row*/, Index /*column*/, Vec& sum) { sum = all(0); });
  }

  /// Adds the outer product of a column, whose elements are RowStep apart, and a row.
  template <Index RowStep = 1>
  HWY_INLINE void add_product(const float* column, const float* row) {
    Vec right[Vectors];
#pragma GCC unroll 4
    for (Index v = 0; v < Vectors; ++v) right[v] = load(row + (v * lanes));
#pragma GCC unroll 16
    for (Index r = 0; r < Rows; ++r) {
      const Vec left = all(column[r * RowStep]);
#pragma GCC unroll 4
      for (Index v = 0; v < Vectors; ++v) add_product_to<Pairs>(sums[r][v], left, right[v]);
    }
  }

  /// Calls visit(row, column, sum) for each vector.
  template <class Visit>
  [[gnu::flatten]] HWY_INLINE void each(const Visit& visit) {
#pragma GCC unroll 16
    for (Index r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (Index v = 0; v < Vectors; ++v) visit(r, v * lanes, sums[r][v]);
    }
  }
};

/// Calls Kernel<Rows, Vectors>::run(arguments...) for the smallest tile that covers rows x columns, or the largest.
template <template <Index, Index> class Kernel, Index Rows = tile_rows, Index Vectors = tile_vectors,
          class... Arguments>
HWY_INLINE void run_tile(Index rows, Index columns, Arguments&&... arguments) {
  if constexpr (Rows > tile_row_unit) {
    if (rows <= Rows - tile_row_unit)
      return run_tile<Kernel, Rows - tile_row_unit, Vectors>(rows, columns, arguments...);
  }
  if constexpr (Vectors > 1) {
    if (columns <= (Vectors - 1) * lanes) return run_tile<Kernel, Rows, Vectors - 1>(rows, columns, arguments...);
  }
  Kernel<Rows, Vectors>::run(arguments...);
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
