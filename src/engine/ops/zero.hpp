#pragma once

#include "engine/ops/calls.hpp"

namespace zt {

inline void check(For<ZeroArgs> /*kernel*/, Trial& trial, int variant) {
  const Operand values = trial.random(1, pick(variant, 2120, 8, 333));
  trial.kernels().run(ZeroArgs{values.elements()});
  compare(trial, "values", values, host(values).zero_());
}

}  // namespace zt
