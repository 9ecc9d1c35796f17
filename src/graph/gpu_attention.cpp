#include "graph/gpu_attention.hpp"

#include <algorithm>

namespace zt {
namespace {

constexpr std::int64_t fp32_bytes = size_of(DType::f32);
/// FlashAttention pads each segment by so many tokens, or each whole row to a multiple of them.
constexpr std::int64_t flash_tile = 128;

/// The tokens for which the backward pass sums the query's gradient in fp32. Without atomics it keeps a copy for each
/// of the blocks that share a head of a segment, and makes enough such blocks to fill the GPU.
std::int64_t summed_tokens(const AttentionProblem& problem, const GpuTarget& gpu) {
  const auto copies = [&](std::int64_t segments) {
    return gpu.deterministic ? ceil_div(gpu.multiprocessors, segments * problem.heads) : 1;
  };
  if (problem.segments == 0) return copies(problem.rows) * problem.rows * round_up(problem.sequence_length, flash_tile);
  const auto with = [&](std::int64_t segments) {
    return copies(segments) * ((problem.rows * problem.sequence_length) + (flash_tile * segments));
  };
  std::int64_t most = with(problem.segments);
  for (std::int64_t fewer = problem.rows; fewer < problem.segments && copies(fewer) > 1; ++fewer) {
    most = std::max(most, with(fewer));
  }
  return most;
}

}  // namespace

AttentionRoute choose_route(const AttentionProblem& problem, const GpuTarget& gpu) {
  const std::int64_t head_dim = problem.head_dim;
  // The libraries draw their own dropout masks, read 16 bytes at a time, and take rows of one token for decoding.
  if (problem.drops || head_dim * size_of(problem.dtype) % 16 != 0 || problem.sequence_length == 1) {
    return AttentionRoute::blockwise;
  }
  const bool dense = problem.segments == 0 && !problem.slides();
  // With segments, the memory-efficient backward would take the longest one's memory for each.
  if (problem.dtype == DType::f32 || head_dim > 256)
    return dense ? AttentionRoute::efficient : AttentionRoute::blockwise;
  // For other lengths, the backward of cuDNN up to 9.15 uploads them from host memory that it then frees. That stalls
  // the stream, and a replayed graph would read whatever lies there.
  const bool suits_cudnn = head_dim <= 128 && problem.sequence_length % 128 == 0;
  if (dense && gpu.compute_capability >= 90 && suits_cudnn && !gpu.deterministic) return AttentionRoute::cudnn;
  // Between these sizes, the backward needs more shared memory than some GPUs have.
  return head_dim <= 192 || head_dim == 256 ? AttentionRoute::flash : AttentionRoute::blockwise;
}

std::int64_t most_segments_per_call(std::int64_t rows, std::int64_t sequence_length, int examples_per_row) {
  // What follows a row's only example is padding, which may see it: no gradient comes from there.
  if (examples_per_row <= 1) return 0;
  // The segments lie along a grid's axis, which ends at 65,535.
  constexpr std::int64_t most_on_a_grid = 32768;
  const std::int64_t in_a_row = std::min<std::int64_t>(examples_per_row + 1, sequence_length);
  const std::int64_t padding_of_twice_the_tokens = 2 * rows * sequence_length / flash_tile;
  return std::clamp(std::min(padding_of_twice_the_tokens, most_on_a_grid), in_a_row, rows * in_a_row);
}

std::int64_t attention_workspace_bytes(const AttentionProblem& problem, const GpuTarget& gpu, bool backward) {
  const AttentionRoute route = choose_route(problem, gpu);
  if (route == AttentionRoute::blockwise) return 0;
  const std::int64_t statistic_bytes = problem.rows * problem.sequence_length * problem.heads * fp32_bytes;
  const std::int64_t query_bytes = statistic_bytes / fp32_bytes * problem.head_dim * size_of(problem.dtype);
  if (route == AttentionRoute::efficient) {
    // For 16 bits it sums its results in fp32.
    const std::int64_t wide_bytes = problem.dtype == DType::f32 ? 0 : 2 * query_bytes;
    return ((backward ? 8 : 3) * query_bytes) + ((backward ? 3 : 1) * wide_bytes);
  }
  if (!backward) return statistic_bytes;
  // Both cuDNN and FlashAttention first give each query head its own gradients of the key and the value.
  const std::int64_t ungrouped_bytes = problem.kv_heads < problem.heads ? 2 * query_bytes : 0;
  const std::int64_t padded_dim = round_up(problem.head_dim, problem.head_dim <= 128 ? 32 : 64);
  return statistic_bytes + ungrouped_bytes +
         (summed_tokens(problem, gpu) * problem.heads * (padded_dim + 1) * fp32_bytes);
}

}  // namespace zt
