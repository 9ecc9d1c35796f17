#include "checkpoint/finite.hpp"

#include <array>
#include <cmath>
#include <cstring>
#include <limits>

namespace zt {
namespace {

/// Without their signs, floats are ordered as their bits are, with infinity and NaN on top.
template <class Bits>
double largest_magnitude(const void* data, DType stored, std::int64_t count) {
  Bits largest = 0;
#pragma omp simd reduction(max : largest)
  for (std::int64_t i = 0; i < count; ++i) {
    Bits bits = 0;
    std::memcpy(&bits, static_cast<const std::byte*>(data) + (i * sizeof bits), sizeof bits);
    bits &= std::numeric_limits<Bits>::max();
    largest = bits > largest ? bits : largest;
  }
  double value = 0;
  convert_on_host(&largest, stored, {&value, DType::f64, 1});
  return value;
}

}  // namespace

bool all_finite(const void* data, DType stored, std::int64_t count, DType dtype) {
  auto* find = largest_magnitude<std::int32_t>;
  if (size_of(stored) != 4)
    find = size_of(stored) == 2 ? largest_magnitude<std::int16_t> : largest_magnitude<std::int64_t>;
  double largest = find(data, stored, count);
  std::array<std::byte, sizeof largest> rounded{};
  convert_on_host(&largest, DType::f64, {rounded.data(), dtype, 1});
  convert_on_host(rounded.data(), dtype, {&largest, DType::f64, 1});
  return std::isfinite(largest);
}

}  // namespace zt
