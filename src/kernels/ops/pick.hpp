#pragma once

#include "kernels/operands.hpp"
#include "support/picking.hpp"

namespace zt {

/// out = the picked columns of `in` + addend
struct PickArgs {
  static constexpr const char* name = "pick";
  Matrix out, in;
  Matrix addend;  ///< Optional.
  Picking picking;

  /// The heads of `in` that make one of `out`.
  [[nodiscard]] ZT_PORTABLE Range sources_of(std::int64_t head) const {
    if (in.columns == picking.from_width) return {0, 1};
    return out.columns == picking.to_width ? Range{0, in.columns / picking.from_width} : Range{head, head + 1};
  }

  [[nodiscard]] auto addresses() const { return addresses_of(out, in, addend); }
  void check(auto require) const {
    require(in.rows == out.rows && shaped_like(out, {addend}) && picking.relates(in.columns, out.columns),
            "picked heads correspond");
  }
};

}  // namespace zt
