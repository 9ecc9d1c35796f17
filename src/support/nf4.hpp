#pragma once

// NF4, as bitsandbytes defines it: each 64 elements of a flattened tensor are their largest magnitude, the scale, times
// one of 16 levels each.
//
// We store blocks: the scale as a float, then two codes to a byte, the first in the high half, padded to 4 bytes. A
// block is 64 values or, where ranks or stacked tensors split those, a divisor of 64 that repeats the scale.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "support/numbers.hpp"

namespace zt {

inline constexpr int nf4_scale_values = 64;
inline constexpr std::array<float, 16> nf4_levels{-1.0F,
                                                  -0.6961928009986877F,
                                                  -0.5250730514526367F,
                                                  -0.39491748809814453F,
                                                  -0.28444138169288635F,
                                                  -0.18477343022823334F,
                                                  -0.09105003625154495F,
                                                  0.0F,
                                                  0.07958029955625534F,
                                                  0.16093020141124725F,
                                                  0.24611230194568634F,
                                                  0.33791524171829224F,
                                                  0.44070982933044434F,
                                                  0.5626170039176941F,
                                                  0.7229568362236023F,
                                                  1.0F};

/// The size of so many values, which are whole blocks.
ZT_PORTABLE constexpr std::int64_t nf4_bytes(std::int64_t values, int block) {
  return values / block * 4 * (1 + ceil_div(block, 8));
}

/// Encodes a part of `around`, which starts where a scale does, and ends where one does or with its tensor.
void encode_nf4(std::span<const float> around, Range part, int block, std::byte* into);
void decode_nf4(const std::byte* blocks, int block, std::span<float> into);

}  // namespace zt
