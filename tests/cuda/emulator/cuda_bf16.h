#pragma once

// Stands in for CUDA's header of this name.

#include "support/half.hpp"

struct __nv_bfloat16 {  // NOLINT(bugprone-reserved-identifier): CUDA's own name.
  std::uint16_t bits;

  explicit operator float() const { return zt::from_bf16(bits); }
};
