#pragma once

// The operands of an fp8 product, as torchao scales and rounds them: each is multiplied so that its largest magnitude
// becomes the format's.

#include <cmath>
#include <cstdint>

#include "support/half.hpp"
#include "support/numbers.hpp"

namespace zt {

/// Whether a product is in fp8, and which operand is a gradient.
enum class Fp8 : std::uint8_t { off, forward, a_is_gradient, b_is_gradient };

struct Fp8Format {
  unsigned mantissa_bits;
  float smallest_normal;
  float largest;

  /// A NaN stays one, and so spoils the product.
  [[nodiscard]] ZT_PORTABLE float scale_for(float maximum) const {
    return largest / (maximum < 1e-12F ? 1e-12F : maximum);
  }
  /// Rounds to nearest even, and saturates.
  [[nodiscard]] ZT_PORTABLE std::uint32_t encode(float value) const {
    const float magnitude = fminf(fabsf(value), largest);
    const std::uint32_t power = bits_of(fmaxf(magnitude, smallest_normal)) & 0x7f800000U;
    // Beside this, a float's last place is the format's, so the addition rounds and counts the steps.
    const std::uint32_t rounder = power + ((23 - mantissa_bits) << 23U);
    const std::uint32_t steps = bits_of(magnitude + float_of(rounder)) - rounder;
    return ((bits_of(value) >> 24U) & 0x80U) | (((power - bits_of(smallest_normal)) >> (23 - mantissa_bits)) + steps);
  }
};

/// e5m2 for a gradient, and e4m3 for weights and activations.
constexpr Fp8Format fp8_format(bool gradient) {
  return gradient ? Fp8Format{2, 0x1p-14F, 57344} : Fp8Format{3, 0x1p-6F, 448};
}

/// Tensor cores take each size in multiples of this.
inline constexpr std::int64_t fp8_multiple = 16;

/// The room for one rounded operand, with its scale. A CPU keeps the values in bf16, which holds them exactly.
constexpr std::int64_t fp8_operand_bytes(std::int64_t rows, std::int64_t columns, bool on_gpu) {
  return alignment_bytes + (round_up(rows, fp8_multiple) * round_up(columns, fp8_multiple) * (on_gpu ? 1 : 2));
}

}  // namespace zt
