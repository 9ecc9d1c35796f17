#include "kernels/cpu/simd/update.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

template <>
void run(Workers& workers, const AdamwArgs& args) {
  const AdamwCoefficients with = adamw_coefficients(args);
  const Row master{args.master.data};
  const Row first_moment = row_of(args.first_moment);
  const Row second_moment = row_of(args.second_moment);
  const Row gradients = row_of(args.gradient);
  const Row weights = row_of(args.weights);
  for_updated(workers, args.gradient, args.first_moment, args.rounding, [=](Span at, Words bits) {
    const Vec gradient = gradients[at] * all(with.gradient_scale);
    const Vec old_first = first_moment[at];
    const Vec first = hn::MulAdd(all(with.first_rate), gradient - old_first, old_first);
    const Vec second =
        hn::MulAdd(all(with.second_rate) * gradient, gradient, all(with.second_kept) * second_moment[at]);
    const Vec denominator = hn::MulAdd(hn::Sqrt(second), all(with.root_scale), all(with.eps));
    const Vec weight = hn::NegMulAdd(all(with.step_size), first / denominator, master[at] * all(with.weight_kept));
    set_moment(first_moment, at, first, bits);
    set_moment(second_moment, at, second, hn::ShiftRight<16>(bits));
    master.set(at, weight);
    if (weights) weights.set(at, weight);
  });
}

template <>
void run(Workers& workers, const SgdArgs& args) {
  const SgdCoefficients with = sgd_coefficients(args);
  const Row master{args.master.data};
  const Row buffer = row_of(args.first_moment);
  const Row gradients = row_of(args.gradient);
  const Row weights = row_of(args.weights);
  for_updated(workers, args.gradient, args.first_moment, args.rounding, [=](Span at, Words bits) {
    const Vec old_weight = master[at];
    Vec direction = hn::MulAdd(all(with.weight_decay), old_weight, gradients[at] * all(with.gradient_scale));
    if (buffer) {
      direction = hn::MulAdd(all(with.momentum), buffer[at], direction);
      set_moment(buffer, at, direction, bits);
    }
    const Vec weight = hn::NegMulAdd(all(with.lr), direction, old_weight);
    master.set(at, weight);
    if (weights) weights.set(at, weight);
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
