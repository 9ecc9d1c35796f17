#pragma once

#include "kernels/cpu/simd/simd.hpp"
#include "kernels/ops/product.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

/// The room that a product needs for its packed operands.
Index product_scratch_floats();
/// A product on this thread. An output that is not fp32 is rounded after each pass in depth. Among experts, `next` is
/// the following one's `b`, or with `transpose_a` its `out`; a small one is fetched meanwhile.
void multiply_in_place(MatmulArgs args, float* scratch, const Matrix& next = {});
/// The same in a part's own scratch, rounding once.
void multiply_alone(Workers& workers, int part, const MatmulArgs& args, const Matrix& next = {});

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
