#pragma once

// The fused kernels, as one interface that each device implements.
//
// Memory is f32, bf16 or f16, and arithmetic is fp32. Activations and weights in one call share a dtype; a
// parameter's gradient may have that dtype or f32. No size need be a multiple of anything, and no pointer aligned
// beyond its element. An output may be the very same matrix as an input of its shape, except where tokens or
// columns are mixed. On a CPU, results do not depend on timing, and a call allocates nothing once it has seen its
// sizes.

#include "kernels/ops/all.hpp"

namespace zt {

/// Every pointer is to the device's memory. On a GPU a call only queues work, and can be captured in a graph.
class Kernels {
 public:
  Kernels() = default;
  Kernels(const Kernels&) = delete;
  Kernels& operator=(const Kernels&) = delete;
  virtual ~Kernels() = default;

  virtual void run(const KernelCall& call) = 0;
};

}  // namespace zt
