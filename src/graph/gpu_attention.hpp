#pragma once

// Which kernel a GPU's attention takes, and what that allocates. The device, the dry-run and the notices all ask here.

#include <cstdint>

#include "support/dtype.hpp"

namespace zt {

/// The GPU that a job is compiled for. Without one at hand, it is an H100.
struct GpuTarget {
  int compute_capability = 90;  ///< 90 for 9.0.
  int multiprocessors = 132;
  bool deterministic = false;
};

/// The compute capability from which tensor cores take fp8.
inline constexpr int first_with_fp8 = 89;

enum class AttentionRoute : std::uint8_t {
  cudnn,      ///< 16 bits, whole rows of a multiple of 128 tokens and no window, from sm_90 on.
  flash,      ///< LibTorch's FlashAttention: 16 bits, with segments and windows.
  efficient,  ///< LibTorch's memory-efficient attention: fp32, whole rows and no window.
  blockwise,  ///< Our own, for all else. It uses no tensor cores.
};

struct AttentionProblem {
  DType dtype = DType::f32;
  std::int64_t rows = 1;
  std::int64_t sequence_length = 1;
  std::int64_t heads = 1;
  std::int64_t kv_heads = 1;
  std::int64_t head_dim = 0;
  std::int64_t window = 0;    ///< 0 is no limit.
  std::int64_t segments = 0;  ///< In one call, or the most that one gets; 0 if rows are whole.
  bool drops = false;

  [[nodiscard]] bool slides() const { return window > 0 && window < sequence_length; }
};

AttentionRoute choose_route(const AttentionProblem& problem, const GpuTarget& gpu);

/// The most segments that one call gets of rows that hold up to `examples_per_row`; 0 if that leaves rows whole.
/// FlashAttention allocates for each segment, so a micro-batch with more of them is cut into several calls.
std::int64_t most_segments_per_call(std::int64_t rows, std::int64_t sequence_length, int examples_per_row);

/// What LibTorch allocates during the forward or the backward pass.
std::int64_t attention_workspace_bytes(const AttentionProblem& problem, const GpuTarget& gpu, bool backward);

}  // namespace zt
