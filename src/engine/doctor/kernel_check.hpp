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

/// One result for each kernel, with activations and weights in `dtype`. The definitions run on the host in fp64.
/// With `eager`, only the kernels that compile.mode = "off" still uses.
std::vector<KernelResult> check_kernels(Device& device, DType dtype, bool eager = false);

/// Throws a RunError that names the first kernel to fail that check, unless ZEROTRAIN_SKIP_KERNEL_CHECK is 1.
void require_sound_kernels(Device& device, DType dtype, bool eager = false);

}  // namespace zt
