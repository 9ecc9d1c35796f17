#include "kernels/cuda/sums.cuh"
#include "kernels/ops/add_squares.hpp"

namespace zt::cuda {
namespace {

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

}  // namespace

template <>
void run(const Queue& queue, const AddSquaresArgs& args) {
  add_over_blocks(queue, {ceil_div(args.values.count, block_threads * pack_size)}, sum_squares, as_row(args.values),
                  args.total);
}

}  // namespace zt::cuda
