#include <bit>

#include "kernels/cuda/threads.cuh"
#include "kernels/ops/decode.hpp"

namespace zt::cuda {
namespace {

/// `shift` is the logarithm of the block's size.
ZT_KERNEL decode_blocks(const __grid_constant__ Matrix out, const std::uint32_t* words, int shift, int block_words,
                        const __grid_constant__ std::array<float, 16> levels) {
  // Here a warp can look up all of them at once.
  __shared__ float table[16];
  if (thread_in_block() < 16) table[thread_in_block()] = levels[thread_in_block()];
  __syncthreads();
  const std::int64_t first = thread_in_grid() * pack_size;
  if (first >= out.columns) return;
  const Place place = place_at(0, first, out.columns);
  Pack pack;
  std::uint32_t codes = 0;
  float scale = 0;
  for_each_element([&](int i) {
    const int within = static_cast<int>(first + i) & ((1 << shift) - 1);
    if (i < place.count && within % pack_size == 0) {
      const std::uint32_t* const block = words + (((first + i) >> shift) * block_words);
      scale = float_of(block[0]);
      codes = block[1 + (within / pack_size)];
    }
    pack[i] = table[(codes >> (4 * ((within % pack_size) ^ 1))) & 15U] * scale;
  });
  store(out, place, pack);
}

}  // namespace

template <>
void run(const Queue& queue, const DecodeArgs& args) {
  launch(queue, {ceil_div(args.out.count, block_threads * pack_size)}, decode_blocks, as_row(args.out),
         reinterpret_cast<const std::uint32_t*>(args.blocks), std::countr_zero(static_cast<unsigned>(args.block)),
         static_cast<int>(nf4_bytes(args.block, args.block) / 4), nf4_levels);
}

}  // namespace zt::cuda
