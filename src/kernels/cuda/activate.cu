#include "kernels/cuda/maximum.cuh"
#include "kernels/ops/activate.hpp"

namespace zt::cuda {
namespace {

struct Activate : ActivationArgs {
  __device__ void operator()(Place place) const {
    Pack result = load(in, place);
    const Pack factors = load_optional(factor, place);
    for_each_element([&](int i) { result[i] = activate(activation, result[i]) * (factor ? factors[i] : 1.0F); });
    store_measured(out, place, result, maximum);
  }
};

struct ActivateBackward : ActivationBackwardArgs {
  __device__ void operator()(Place place) const {
    const Pack x = load(in, place);
    Pack gradient = load(out_gradient, place);
    if (factor) {
      const Pack factors = load(factor, place);
      Pack for_factor;
      for_each_element([&](int i) {
        for_factor[i] = gradient[i] * activate(activation, x[i]);
        gradient[i] *= factors[i];
      });
      store_measured(factor_gradient, place, for_factor, maximum);
    }
    for_each_element([&](int i) { gradient[i] *= activation_slope(activation, x[i]); });
    store_measured(in_gradient, place, gradient, maximum);
  }
};

}  // namespace

template <>
void run(const Queue& queue, const ActivationArgs& args) {
  clear_maximum(queue, args.maximum);
  for_each_pack(queue, args.in.rows, args.in.columns, Activate{args});
}

template <>
void run(const Queue& queue, const ActivationBackwardArgs& args) {
  clear_maximum(queue, args.maximum);
  for_each_pack(queue, args.in.rows, args.in.columns, ActivateBackward{args});
}

}  // namespace zt::cuda
