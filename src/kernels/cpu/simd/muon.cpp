#include "kernels/ops/muon.hpp"
#include "kernels/cpu/simd/update.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

template <>
void run(Workers& workers, const MomentumArgs& args) {
  const Row direction = row_of(args.direction);
  const Row gradients = row_of(args.gradient);
  const Row moments = row_of(args.moment);
  const float scale = args.gradient_scale;
  const auto kept = static_cast<float>(args.momentum);
  const auto rate = static_cast<float>(1 - args.momentum);
  for_updated(workers, args.gradient, args.moment, args.rounding, [=](Span at, Words bits) {
    const Vec gradient = gradients[at] * all(scale);
    const Vec old = moments[at];
    const Vec moment = hn::MulAdd(all(rate), gradient - old, old);
    set_moment(moments, at, moment, bits);
    direction.set(at, hn::MulAdd(all(kept), moment - gradient, gradient));
  });
}

template <>
void run(Workers& workers, const NormaliseArgs& args) {
  const float divisor = args.divisor();
  for_rows(workers, as_row(args.values), [&](Index /*row*/, Range range) {
    const Row values = row_of(args.values);
    for_spans(range, [&](Span at) { values.set(at, values[at] / all(divisor)); });
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
