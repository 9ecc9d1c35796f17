#pragma once

#include <cmath>
#include "engine/ops/calls.hpp"

namespace zt {

inline RandomRounding rounding_to_check(int variant) {
  return variant == 0 ? RandomRounding{7, 3} : RandomRounding{7, 3, 40, 16, {{{2, 7}, {20, 31}}}};
}

/// Rounding at random may be off by a whole step of bf16, which is twice what rounding to the nearest is.
inline void compare_moment(Trial& trial, std::string_view name, const Operand& moment, const Tensor& expected) {
  compare(trial, name, moment, expected, moment.dtype == DType::bf16 ? 2 : 1);
}

template <bool adamw>
void check_update(Trial& trial, int variant) {
  const std::int64_t count = pick(variant, 2120, 8, 333);
  const Operand master = trial.random(1, count, DType::f32);
  const Operand weights = trial.dtype() == DType::f32 ? Operand{} : trial.output(1, count);
  const Operand gradient = trial.random(1, count, variant == 2 ? trial.dtype() : DType::f32);
  const DType state = variant == 0 ? DType::f32 : DType::bf16;
  const Operand first = adamw || variant != 1 ? trial.random(1, count, state) : Operand{};
  const Operand second = adamw ? trial.place(values_of(host(first).square()), 1, count, state) : Operand{};
  const UpdateArgs args{master.elements(),
                        weights.elements(),
                        gradient.elements(),
                        first.elements(),
                        second.elements(),
                        /*gradient_scale=*/0.5F,
                        /*lr=*/0.25,
                        /*weight_decay=*/0.125,
                        /*beta1=*/first ? 0.9 : 0,
                        /*beta2=*/0.95,
                        /*eps=*/0.01,
                        /*step=*/3,
                        rounding_to_check(variant)};
  const Tensor scaled = host(gradient).mul(args.gradient_scale);
  Tensor moment;
  Tensor updated;
  if constexpr (adamw) {
    trial.kernels().run(AdamwArgs{args});
    moment = host(first).lerp(scaled, 1 - args.beta1);
    const Tensor squares = host(second).lerp(scaled.square(), 1 - args.beta2);
    compare_moment(trial, "second_moment", second, squares);
    const Tensor root = squares.div(1 - std::pow(args.beta2, args.step)).sqrt().add(args.eps);
    updated = host(master)
                  .mul(1 - (args.lr * args.weight_decay))
                  .addcdiv(moment, root, -args.lr / (1 - std::pow(args.beta1, args.step)));
  } else {
    trial.kernels().run(SgdArgs{args});
    moment = scaled.add(host(master), args.weight_decay);
    if (first) moment = moment.add(host(first), args.beta1);
    updated = host(master).sub(moment, args.lr);
  }
  compare_moment(trial, "first_moment", first, moment);
  compare(trial, "master", master, updated);
  compare(trial, "weights", weights, updated);
}

inline void check(For<AdamwArgs> /*kernel*/, Trial& trial, int variant) { check_update<true>(trial, variant); }
inline void check(For<SgdArgs> /*kernel*/, Trial& trial, int variant) { check_update<false>(trial, variant); }

}  // namespace zt
