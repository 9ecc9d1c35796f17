#pragma once

// Checks a device's fused kernels against their definitions in plain ATen ops, on small ragged problems.

#include <string>
#include <vector>

#include "engine/device.hpp"

namespace zt {

struct KernelResult {
  std::string kernel;
  double error = 0;     ///< The largest error seen, as a share of what rounding explains.
  std::string failure;  ///< Which case went wrong and how; empty if the kernel passed.
};

/// Which kernels are in question.
struct KernelUse {
  bool eager = false;  ///< Only those that compile.mode = "off" still uses.
  bool fp8 = true;     ///< Also the product in fp8.
};

/// One result for each such kernel, with activations and weights in `dtype`. The definitions run on the host in fp64.
std::vector<KernelResult> check_kernels(Device& device, DType dtype, KernelUse use = {});

/// Throws a RunError that names the first kernel to fail that check, unless ZEROTRAIN_SKIP_KERNEL_CHECK is 1.
void require_sound_kernels(Device& device, DType dtype, KernelUse use = {});

}  // namespace zt
