#pragma once

#include "kernels/cuda/threads.cuh"
#include "kernels/ops/update.hpp"

namespace zt::cuda {

/// Rounds a pack of each moment at random, if they are kept in bf16.
__device__ __forceinline__ void round_moments(const RandomRounding& rounding, DType dtype, Place place, Pack& first,
                                              Pack& second) {
  if (dtype != DType::bf16) return;
  Range run;
  for_each_element([&](int i) {
    if (run.empty()) run = rounding.run_from(place.column + i);
    const std::uint32_t bits = rounding.bits_at(run.begin++);
    first[i] = rounded_at_random(first[i], bits);
    second[i] = rounded_at_random(second[i], bits >> 16U);
  });
}

}  // namespace zt::cuda
