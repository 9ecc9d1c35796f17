#pragma once

#include "kernels/operands.hpp"

namespace zt {

/// out = a_scale * a_factor * a + b_scale * b, with b optional. All three dtypes may differ, so it also copies and
/// converts.
struct CombineArgs {
  static constexpr const char* name = "combine";
  Matrix out, a, b;
  float a_scale = 1;
  float b_scale = 1;
  Matrix a_factor;  ///< Optional, [1, 1].

  [[nodiscard]] auto addresses() const { return addresses_of(out, a, b, a_factor); }
  void check(auto require) const {
    require(shaped_like(out, {a, b}) && shaped(1, 1, {a_factor}), "combined matrices have one shape");
  }
};

}  // namespace zt
