#pragma once

#include "engine/ops/update.hpp"

namespace zt {

inline void check(For<MomentumArgs> /*kernel*/, Trial& trial, int variant) {
  const std::int64_t count = pick(variant, 2120, 8, 333);
  const Operand gradient = trial.random(1, count);
  const Operand direction = variant == 0 ? gradient : trial.output(1, count);
  const Operand moment = trial.random(1, count, variant == 1 ? DType::f32 : DType::bf16);
  const MomentumArgs args{direction.elements(),      gradient.elements(), moment.elements(), 0.5F, 0.75,
                          rounding_to_check(variant)};
  trial.kernels().run(args);
  const Tensor scaled = host(gradient).mul(args.gradient_scale);
  const Tensor advanced = host(moment).lerp(scaled, 1 - args.momentum);
  compare_moment(trial, "moment", moment, advanced);
  compare(trial, "direction", direction, scaled.lerp(advanced, args.momentum));
}

inline void check(For<NormaliseArgs> /*kernel*/, Trial& trial, int variant) {
  const Operand values = trial.random(1, pick(variant, 2120, 8, 333));
  const double norm = pick(variant, 7.0, 0.0, 0.75);
  trial.kernels().run(NormaliseArgs{values.elements(), trial.on_device(std::vector{norm * norm}), 0.5F});
  compare(trial, "values", values, host(values).div(std::max(norm, 0.5)));
}

}  // namespace zt
