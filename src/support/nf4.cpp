#include "support/nf4.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace zt {
namespace {

/// The nearest level, or of two the lower.
unsigned code_of(float scaled) {
  static constexpr auto midpoints = [] {
    std::array<float, 15> all{};
    for (std::size_t i = 0; i < all.size(); ++i) all.at(i) = (nf4_levels.at(i) + nf4_levels.at(i + 1)) / 2;
    return all;
  }();
  unsigned code = 0;
  for (const unsigned step : {8U, 4U, 2U, 1U})
    code += step * static_cast<unsigned>(scaled > midpoints[code + step - 1]);
  return code;
}

}  // namespace

void encode_nf4(std::span<const float> around, Range part, int block, std::byte* into) {
  std::fill_n(into, nf4_bytes(part.size(), block), std::byte{});
  for (std::int64_t first = part.begin; first < part.end; first += block, into += nf4_bytes(block, block)) {
    const std::span rest = around.subspan(first / nf4_scale_values * nf4_scale_values);
    float scale = 0;
    for (const float value : rest.first(std::min<std::size_t>(rest.size(), nf4_scale_values)))
      scale = std::max(scale, std::abs(value));
    std::memcpy(into, &scale, sizeof scale);
    const float inverse = 1 / std::max(scale, 1e-38F);
    for (int i = 0; i < block; ++i)
      into[sizeof scale + (i / 2)] |=
          static_cast<std::byte>(code_of(around[first + i] * inverse) << (i % 2 == 0 ? 4U : 0U));
  }
}

void decode_nf4(const std::byte* blocks, int block, std::span<float> into) {
  for (std::size_t first = 0; first < into.size(); first += block, blocks += nf4_bytes(block, block)) {
    float scale = 0;
    std::memcpy(&scale, blocks, sizeof scale);
    for (int i = 0; i < block; i += 2) {
      const auto codes = static_cast<unsigned>(blocks[sizeof scale + (i / 2)]);
      into[first + i] = nf4_levels[codes >> 4U] * scale;
      if (block > 1) into[first + i + 1] = nf4_levels[codes & 15U] * scale;
    }
  }
}

}  // namespace zt
