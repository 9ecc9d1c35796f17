#pragma once

#include "kernels/operands.hpp"

namespace zt {

/// Adds the sum of the squares to *total. An infinity or a NaN among the values makes it not finite.
struct AddSquaresArgs {
  static constexpr const char* name = "add_squares";
  Elements values;
  double* total = nullptr;

  [[nodiscard]] auto addresses() const { return addresses_of(values, total); }
  void check(auto /*require*/) const {}
};

}  // namespace zt
