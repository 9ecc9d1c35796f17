#pragma once

// The CUDA kernels. Each function does what the method of Kernels with its name does, by queueing work on a stream.
// None allocates, waits or uses atomics, so all can be captured in a graph and give the same bits in every run.

#include <cstdint>

#include "kernels/kernels.hpp"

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

void combine(const Queue& queue, const CombineArgs& args);
void column_sum(const Queue& queue, const ColumnSumArgs& args);
void embedding(const Queue& queue, const EmbeddingArgs& args);
void embedding_backward(const Queue& queue, const EmbeddingArgs& args);
void norm(const Queue& queue, const NormArgs& args);
void norm_backward(const Queue& queue, const NormBackwardArgs& args);
void rotary(const Queue& queue, const RotaryArgs& args);
void activation(const Queue& queue, const ActivationArgs& args);
void activation_backward(const Queue& queue, const ActivationBackwardArgs& args);
void dropout(const Queue& queue, const DropoutArgs& args);
void cross_entropy(const Queue& queue, const CrossEntropyArgs& args);
void add_squares(const Queue& queue, Elements values, double* total);
void adamw(const Queue& queue, const UpdateArgs& args);
void sgd(const Queue& queue, const UpdateArgs& args);
void zero(const Queue& queue, Elements values);

/// These take any shape, alignment and mask, but do not use tensor cores.
void blockwise_attention(const Queue& queue, const AttentionArgs& args);
void blockwise_attention_backward(const Queue& queue, const AttentionBackwardArgs& args);

}  // namespace zt::cuda
