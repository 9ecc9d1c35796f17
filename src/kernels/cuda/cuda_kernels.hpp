#pragma once

// The CUDA kernels. Each queues work on a stream.
// None allocates, waits or sums with atomics, so all can be captured in a graph and give the same bits in every run.

#include <cstdint>

#include "kernels/operands.hpp"

struct CUstream_st;

namespace zt::cuda {

/// What a run gives its Queue. With less, the kernels only have less parallelism.
inline constexpr std::int64_t workspace_bytes = 16 << 20;

struct Queue {
  CUstream_st* stream = nullptr;
  Elements workspace;  ///< f32, aligned; holds partial sums within one call.
  int multiprocessors = 1;
  std::int64_t shared_bytes = 48 << 10;  ///< The most shared memory that a block can have.
};

/// Throws a RunError unless `status`, a cudaError_t, is cudaSuccess. `action` completes "CUDA failed to".
void require_success(int status, const char* action);
/// Throws a RunError unless the workspace holds at least one row of partial sums.
void require_workspace(std::int64_t rows_that_fit);

/// A kernel. The file with its op's name specialises this. Products have none, since they go to cuBLAS.
template <class Args>
void run(const Queue& queue, const Args& args);

}  // namespace zt::cuda
