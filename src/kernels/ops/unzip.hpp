#pragma once

#include "kernels/operands.hpp"

namespace zt {

/// Deals runs of `width` columns from `whole` to `first` and `second` in turn, or with `inverse` collects them.
struct UnzipArgs {
  static constexpr const char* name = "unzip";
  Matrix whole, first, second;
  std::int64_t width = 0;
  bool inverse = false;

  [[nodiscard]] auto addresses() const { return addresses_of(whole, first, second); }
  void check(auto require) const {
    require(is_multiple(whole.columns, 2 * width) && shaped(whole.rows, whole.columns / 2, {first, second}),
            "both halves are of whole runs");
  }
};

}  // namespace zt
