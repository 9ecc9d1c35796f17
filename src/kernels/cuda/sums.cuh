#pragma once

// Sums over many blocks take two launches: each block leaves a partial sum in the workspace, and a second kernel adds
// those in a fixed order.

#include <algorithm>

#include "kernels/cuda/threads.cuh"

namespace zt::cuda {

/// Enough blocks to fill any GPU, and few enough that one block adds their sums quickly.
inline constexpr std::int64_t most_partial_sums = 1024;

template <class Total>
ZT_KERNEL add_partial_sums(const Total* partial_sums, int count, Total* total) {
  Total sum = 0;
  for (int i = thread_in_block(); i < count; i += block_threads) sum += partial_sums[i];
  sum = reduce_block(sum, Sum{});
  if (thread_in_block() == 0) *total += sum;
}

/// Adds to *total, if that is given, what the kernel's blocks, which are at most the grid's, leave in their partial
/// sums.
template <class Args>
void add_over_blocks(const Queue& queue, Grid grid, void (*kernel)(Args, double*), const Args& args, double* total) {
  const std::int64_t room = queue.workspace.bytes() / size_of(DType::f64);
  grid.x = std::min({grid.x, most_partial_sums, room});
  auto* const partial_sums = static_cast<double*>(queue.workspace.data);
  launch(queue, grid, kernel, args, partial_sums);
  if (total != nullptr) launch(queue, {}, add_partial_sums<double>, partial_sums, static_cast<int>(grid.x), total);
}

}  // namespace zt::cuda
