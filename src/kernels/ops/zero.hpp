#pragma once

#include "kernels/operands.hpp"

namespace zt {

/// Sets every byte to zero.
struct ZeroArgs {
  static constexpr const char* name = "zero";
  Elements values;

  [[nodiscard]] auto addresses() const { return addresses_of(values); }
  void check(auto /*require*/) const {}
};

}  // namespace zt
