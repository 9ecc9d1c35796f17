#pragma once

#include "kernels/operands.hpp"

namespace zt {

/// Sets *maximum to the largest magnitude, or to a NaN if there is one. Other kernels with an optional `maximum` do the
/// same for what they store.
struct MaximumArgs {
  static constexpr const char* name = "maximum";
  Matrix values;
  float* maximum = nullptr;

  [[nodiscard]] auto addresses() const { return addresses_of(values, maximum); }
  void check(auto /*require*/) const {}
};

}  // namespace zt
