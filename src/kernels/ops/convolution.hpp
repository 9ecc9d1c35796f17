#pragma once

#include "kernels/operands.hpp"

namespace zt {

/// out[t, c] = the sum over d of weight[c, taps - 1 - d] * in[t - d, c], as far back as the example goes. If
/// `transposed`, t + d takes the place of t - d. `out` lies apart from `in`.
struct ConvolutionArgs {
  static constexpr const char* name = "convolution";
  Matrix out, in;
  Matrix weight;  ///< [1, columns x taps]
  const std::int32_t* positions = nullptr;
  bool transposed = false;

  [[nodiscard]] ZT_PORTABLE std::int64_t taps() const { return weight.columns / in.columns; }
  /// The token that is so far from `token`, or -1 if it is of another example.
  [[nodiscard]] ZT_PORTABLE std::int64_t source(std::int64_t token, std::int64_t distance) const {
    if (!transposed) return positions[token] >= distance ? token - distance : -1;
    return token + distance < in.rows && positions[token + distance] >= distance ? token + distance : -1;
  }

  [[nodiscard]] auto addresses() const { return addresses_of(out, in, weight, positions); }
  void check(auto require) const {
    require(shaped_like(in, {out}) && is_multiple(weight.columns, in.columns), "each column has its taps");
    require(in.rows == 0 || positions[0] == 0, "the first token begins an example");
  }
};

struct ConvolutionBackwardArgs {
  static constexpr const char* name = "convolution_backward";
  Matrix out_gradient, in, weight_gradient;
  const std::int32_t* positions = nullptr;
  bool accumulate = false;

  [[nodiscard]] auto addresses() const { return addresses_of(out_gradient, in, weight_gradient, positions); }
  void check(auto require) const { ConvolutionArgs{out_gradient, in, weight_gradient, positions}.check(require); }
};

}  // namespace zt
