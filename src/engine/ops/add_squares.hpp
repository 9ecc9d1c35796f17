#pragma once

#include "engine/ops/calls.hpp"

namespace zt {

inline void check(For<AddSquaresArgs> /*kernel*/, Trial& trial, int variant) {
  const Operand values = trial.random(1, pick(variant, 9000, 8, 2051), variant == 1 ? DType::f32 : trial.dtype());
  const Operand total = trial.output(1, 1, DType::f64, /*accumulate=*/true);
  trial.kernels().run(AddSquaresArgs{values.elements(), static_cast<double*>(total.data)});
  compare_sum(trial, "total", total, host(values).square().sum());
}

}  // namespace zt
