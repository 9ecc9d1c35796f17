#pragma once

#include "kernels/ops/product.hpp"
#include "support/fp8.hpp"

namespace zt {

/// A product whose two operands are first scaled, and rounded to fp8. The sum is in fp32.
struct Fp8ProductArgs {
  static constexpr const char* name = "fp8_product";
  MatmulArgs product;
  Fp8 kind = Fp8::forward;
  const float* a_maximum = nullptr;
  const float* b_maximum = nullptr;
  std::byte* room = nullptr;  ///< Aligned; the fp8_operand_bytes of a, and then those of b.

  [[nodiscard]] auto addresses() const {
    return addresses_of(product.out, product.a, product.b, product.bias, a_maximum, b_maximum, room);
  }
  void check(auto require) const {
    product.check(require);
    require(product.alpha == 1, "a product in fp8 has no factor");
  }
};

/// One operand's rounding on a GPU. `into` gets a row for each of the operand's lines, dense and padded with zeros to
/// fp8_multiple both ways.
struct Fp8CastArgs {
  Matrix from;
  bool transposed = false;  ///< The lines are its columns.
  Fp8Format format;
  const float* maximum = nullptr;
  std::uint8_t* into = nullptr;
  float* inverse_scale = nullptr;

  [[nodiscard]] ZT_PORTABLE std::int64_t lines() const {
    return round_up(transposed ? from.columns : from.rows, fp8_multiple);
  }
  [[nodiscard]] ZT_PORTABLE std::int64_t depth() const {
    return round_up(transposed ? from.rows : from.columns, fp8_multiple);
  }
};

}  // namespace zt
