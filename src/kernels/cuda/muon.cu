#include "kernels/cuda/update.cuh"
#include "kernels/ops/muon.hpp"

namespace zt::cuda {
namespace {

struct AdvanceMomentum {
  Matrix direction, gradient, moment;
  float gradient_scale, kept, rate;
  RandomRounding rounding;

  __device__ void operator()(Place place) const {
    Pack values = load(gradient, place);
    Pack moments = load(moment, place);
    for_each_element([&](int i) {
      values[i] *= gradient_scale;
      moments[i] += rate * (values[i] - moments[i]);
      values[i] += kept * (moments[i] - values[i]);
    });
    Pack unused;
    round_moments(rounding, moment.dtype, place, moments, unused);
    store(moment, place, moments);
    store(direction, place, values);
  }
};

struct DivideByNorm : NormaliseArgs {
  Matrix row;

  __device__ void operator()(Place place) const {
    Pack pack = load(row, place);
    const float norm = divisor();
    for_each_element([&](int i) { pack[i] /= norm; });
    store(row, place, pack);
  }
};

}  // namespace

template <>
void run(const Queue& queue, const MomentumArgs& args) {
  for_each_pack(
      queue, 1, args.gradient.count,
      AdvanceMomentum{as_row(args.direction), as_row(args.gradient), as_row(args.moment), args.gradient_scale,
                      static_cast<float>(args.momentum), static_cast<float>(1 - args.momentum), args.rounding});
}

template <>
void run(const Queue& queue, const NormaliseArgs& args) {
  for_each_pack(queue, 1, args.values.count, DivideByNorm{args, as_row(args.values)});
}

}  // namespace zt::cuda
