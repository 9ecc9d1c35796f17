#include "kernels/cuda/threads.cuh"
#include "kernels/ops/preference.hpp"

namespace zt::cuda {
namespace {

/// One block takes pair after pair, which fixes the order of the sums. The work is one number for each token.
ZT_KERNEL weigh_pairs(const __grid_constant__ PreferenceArgs args) {
  for (std::int64_t index = 0; index < args.count; ++index) {
    const zt::Pair pair = args.pairs[index];
    if (pair.begin == pair.end) continue;
    double margin = 0;
    for (int token = pair.begin + thread_in_block(); token < pair.end; token += block_threads)
      margin += PreferenceArgs::sign_at(pair, token) * args.per_token[token];
    const float slope = args.settle(pair, static_cast<float>(reduce_block(margin, Sum{})), thread_in_block() == 0);
    for (int token = pair.begin + thread_in_block(); token < pair.end; token += block_threads)
      args.per_token[token] = PreferenceArgs::sign_at(pair, token) * slope;
  }
}

}  // namespace

template <>
void run(const Queue& queue, const PreferenceArgs& args) {
  launch(queue, {}, weigh_pairs, args);
}

}  // namespace zt::cuda
