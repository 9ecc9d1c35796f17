#pragma once

#include "kernels/operands.hpp"
#include "support/nf4.hpp"

namespace zt {

/// Fills a run of elements from blocks of NF4.
struct DecodeArgs {
  static constexpr const char* name = "decode";
  Elements out;
  const std::byte* blocks = nullptr;  ///< Aligned to 4 bytes.
  int block = nf4_scale_values;

  [[nodiscard]] auto addresses() const { return addresses_of(out, blocks); }
  void check(auto require) const {
    require(is_multiple(nf4_scale_values, block) && is_multiple(out.count, block), "NF4 comes in whole blocks");
  }
};

}  // namespace zt
