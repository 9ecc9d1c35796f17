#pragma once

#include "kernels/operands.hpp"

namespace zt {

/// out = dropout(in) + residual. Without a residual it is its own backward.
struct DropoutArgs {
  static constexpr const char* name = "dropout";
  Matrix out, in;
  Matrix residual;  ///< Optional.
  DropoutMask mask;
  std::int64_t sequence_length = 0;

  [[nodiscard]] auto addresses() const { return addresses_of(out, in, residual, mask.row_keys); }
  void check(auto require) const {
    require(shaped_like(in, {out, residual}), "dropout's operands have one shape");
    require(mask.probability == 0 || sequence_length > 0, "dropout has a sequence length");
  }
};

}  // namespace zt
