#include "kernels/cuda/sums.cuh"
#include "kernels/ops/balance.hpp"

namespace zt::cuda {
namespace {

/// A block takes one row (blockIdx.x), and a warp's width of experts (y).
ZT_KERNEL count_choices(const __grid_constant__ BalanceArgs args) {
  __shared__ float of_warp[block_warps][warp_threads];
  const int lane = thread_in_block() % warp_threads;
  const int warp = thread_in_block() / warp_threads;
  const std::int64_t row = args.rows().begin + blockIdx.x;
  const std::int64_t expert = (blockIdx.y * warp_threads) + lane;
  float count = 0;
  for (std::int64_t token = warp; expert < args.scores.columns && token < args.real_tokens[row]; token += block_warps)
    count += args.routing.floats((row * args.sequence_length) + token)[expert] != 0 ? 1.0F : 0.0F;
  of_warp[warp][lane] = count;
  __syncthreads();
  if (warp != 0 || expert >= args.scores.columns) return;
  for (int other = 1; other < block_warps; ++other) count += of_warp[other][lane];
  args.counts.floats(blockIdx.x)[expert] = count;
}

/// The blocks' sums of the loss, and then those of the load.
ZT_KERNEL balance_tokens(const __grid_constant__ BalanceArgs args, double* partial_sums) {
  const Warp warp;
  double loss = 0;
  double load = 0;
  for (std::int64_t token = thread_in_grid() / warp_threads; token < args.scores.rows;
       token += gridDim.x * block_warps) {
    const BalanceArgs::Shares shares = args.balance_token(warp, token);
    loss += warp.lane == 0 ? shares.loss : 0.0F;
    load += warp.lane == 0 ? shares.load : 0.0F;
  }
  loss = reduce_block(loss, Sum{});
  load = reduce_block(load, Sum{});
  if (thread_in_block() != 0) return;
  partial_sums[blockIdx.x] = loss;
  partial_sums[gridDim.x + blockIdx.x] = load;
}

}  // namespace

template <>
void run(const Queue& queue, const BalanceArgs& args) {
  launch(queue, {args.rows().size(), ceil_div(args.scores.columns, warp_threads)}, count_choices, args);
  const std::int64_t blocks = std::min({ceil_div(args.scores.rows, block_warps), most_partial_sums,
                                        queue.workspace.bytes() / (2 * size_of(DType::f64))});
  auto* const partial_sums = static_cast<double*>(queue.workspace.data);
  launch(queue, {blocks}, balance_tokens, args, partial_sums);
  for (int sum = 0; sum < 2 && args.sums != nullptr; ++sum)
    launch(queue, {}, add_partial_sums<double>, partial_sums + (sum * blocks), static_cast<int>(blocks),
           args.sums + sum);
}

}  // namespace zt::cuda
