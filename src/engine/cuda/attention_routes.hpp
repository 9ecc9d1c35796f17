#pragma once

// A GPU's attention, on the route that graph/gpu_attention.hpp chooses. All routes leave the same log-sum-exp, so a
// backward need not take its forward's.

#include "engine/device.hpp"
#include "graph/gpu_attention.hpp"
#include "kernels/cuda/cuda_kernels.hpp"

namespace zt {

/// Where a GPU's kernels run. The queue's stream must be LibTorch's current one.
struct GpuContext {
  DeviceAddress device;
  cuda::Queue queue;
  GpuTarget target;
};

/// Whether each row starts on 16 bytes, as the libraries' fast kernels need.
bool has_aligned_rows(const Matrix& matrix);

AttentionRoute route_of(const AttentionArgs& args, const GpuTarget& target);

void gpu_attention(const GpuContext& gpu, const AttentionArgs& args);
void gpu_attention_backward(const GpuContext& gpu, const AttentionBackwardArgs& args);

}  // namespace zt
