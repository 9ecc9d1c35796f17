// The casts of an fp8 product. The product itself goes to cuBLAS.

#include "kernels/cuda/threads.cuh"
#include "kernels/ops/fp8_product.hpp"

namespace zt::cuda {
namespace {

constexpr int cast_tile = 64;

/// The codes of a pack, which may lie in the padding.
__device__ __forceinline__ std::uint64_t codes_at(const Fp8CastArgs& args, std::int64_t row, std::int64_t column) {
  const float scale = args.format.scale_for(*args.maximum);
  if (row == 0 && column == 0) *args.inverse_scale = 1 / scale;
  if (row >= args.from.rows || column >= args.from.columns) return 0;
  const Pack pack = load(args.from, place_at(row, column, args.from.columns));
  std::uint64_t codes = 0;
  for_each_element([&](int i) { codes |= std::uint64_t{args.format.encode(pack[i] * scale)} << (8 * i); });
  return codes;
}

struct CastRows : Fp8CastArgs {
  __device__ void operator()(Place place) const {
    *reinterpret_cast<std::uint64_t*>(into + (place.row * depth()) + place.column) =
        codes_at(*this, place.row, place.column);
  }
};

/// A block reads a square tile along its rows, and writes it along its columns.
ZT_KERNEL cast_columns(const __grid_constant__ Fp8CastArgs args, std::int64_t tiles_in_depth) {
  // An odd number of words in a row spreads a column over the banks.
  __shared__ std::uint32_t tile[cast_tile][(cast_tile / 4) + 1];
  constexpr int packs_in_row = cast_tile / pack_size;
  const std::int64_t first_row = blockIdx.x % tiles_in_depth * cast_tile;
  const std::int64_t first_column = blockIdx.x / tiles_in_depth * cast_tile;
  const int along = thread_in_block() % packs_in_row * pack_size;
  for (int row = thread_in_block() / packs_in_row; row < cast_tile; row += block_threads / packs_in_row) {
    const std::uint64_t codes = codes_at(args, first_row + row, first_column + along);
    tile[row][along / 4] = static_cast<std::uint32_t>(codes);
    tile[row][(along / 4) + 1] = static_cast<std::uint32_t>(codes >> 32U);
  }
  __syncthreads();
  for (int line = thread_in_block() / packs_in_row; line < cast_tile; line += block_threads / packs_in_row) {
    if (first_column + line >= args.lines() || first_row + along >= args.depth()) continue;
    std::uint64_t codes = 0;
    for_each_element(
        [&](int i) { codes |= std::uint64_t{(tile[along + i][line / 4] >> (8 * (line % 4))) & 0xffU} << (8 * i); });
    *reinterpret_cast<std::uint64_t*>(args.into + ((first_column + line) * args.depth()) + first_row + along) = codes;
  }
}

}  // namespace

template <>
void run(const Queue& queue, const Fp8CastArgs& args) {
  if (!args.transposed) return for_each_pack(queue, args.lines(), args.depth(), CastRows{args});
  const std::int64_t tiles_in_depth = ceil_div(args.depth(), cast_tile);
  launch(queue, {tiles_in_depth * ceil_div(args.lines(), cast_tile)}, cast_columns, args, tiles_in_depth);
}

}  // namespace zt::cuda
