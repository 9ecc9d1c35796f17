#include "kernels/ops/update.hpp"
#include "kernels/cpu/simd/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

template <>
void run(Workers& workers, const AdamwArgs& args) {
  for_rows(workers, as_row(args.master), [&](Index /*row*/, Range range) {
    const AdamwCoefficients with = adamw_coefficients(args);
    const Row master{args.master.data};
    const Row first_moment{args.first_moment.data};
    const Row second_moment{args.second_moment.data};
    const Row gradients = row_of(args.gradient);
    const Row weights = row_of(args.weights);
    for_spans(range, [&](Span at) {
      const Vec gradient = gradients[at] * all(with.gradient_scale);
      const Vec old_first = first_moment[at];
      const Vec first = hn::MulAdd(all(with.first_rate), gradient - old_first, old_first);
      const Vec second =
          hn::MulAdd(all(with.second_rate) * gradient, gradient, all(with.second_kept) * second_moment[at]);
      const Vec denominator = hn::MulAdd(hn::Sqrt(second), all(with.root_scale), all(with.eps));
      const Vec weight = hn::NegMulAdd(all(with.step_size), first / denominator, master[at] * all(with.weight_kept));
      first_moment.set(at, first);
      second_moment.set(at, second);
      master.set(at, weight);
      if (weights) weights.set(at, weight);
    });
  });
}

template <>
void run(Workers& workers, const SgdArgs& args) {
  for_rows(workers, as_row(args.master), [&](Index /*row*/, Range range) {
    const SgdCoefficients with = sgd_coefficients(args);
    const Row master{args.master.data};
    const Row buffer{args.first_moment.data};
    const Row gradients = row_of(args.gradient);
    const Row weights = row_of(args.weights);
    for_spans(range, [&](Span at) {
      const Vec old_weight = master[at];
      Vec direction = hn::MulAdd(all(with.weight_decay), old_weight, gradients[at] * all(with.gradient_scale));
      if (buffer) {
        direction = hn::MulAdd(all(with.momentum), buffer[at], direction);
        buffer.set(at, direction);
      }
      const Vec weight = hn::NegMulAdd(all(with.lr), direction, old_weight);
      master.set(at, weight);
      if (weights) weights.set(at, weight);
    });
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
