#include "kernels/cuda/threads.cuh"
#include "kernels/ops/decay.hpp"

namespace zt::cuda {
namespace {

struct Decay : DecayArgs {
  __device__ void operator()(Place place) const {
    Pack values = load(in, place);
    values += load(bias, in_row(0, place));
    Pack slopes = load(log_rate, in_row(0, place));
    const Pack gradient = load_optional(out_gradient, place);
    for_each_element([&](int i) {
      const Element element = at(values[i], slopes[i]);
      values[i] = element.value * (out_gradient ? gradient[i] : 1.0F);
      slopes[i] = element.slope * gradient[i];
    });
    store(out, place, values);
    if (in_gradient) store(in_gradient, place, slopes);
  }
};

}  // namespace

template <>
void run(const Queue& queue, const DecayArgs& args) {
  for_each_pack(queue, args.in.rows, args.in.columns, Decay{args});
}

}  // namespace zt::cuda
