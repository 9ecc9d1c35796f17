#include "kernels/cuda/threads.cuh"
#include "kernels/ops/add.hpp"

namespace zt::cuda {
namespace {

struct Combine : CombineArgs {
  __device__ void operator()(Place place) const {
    Pack result = load(a, place);
    const float factor = a_factor ? a_scale * load(a_factor, {0, 0, 1})[0] : a_scale;
    for_each_element([&](int i) { result[i] *= factor; });
    if (b) {
      const Pack other = load(b, place);
      for_each_element([&](int i) { result[i] += b_scale * other[i]; });
    }
    store(out, place, result);
  }
};

}  // namespace

template <>
void run(const Queue& queue, const CombineArgs& args) {
  for_each_pack(queue, args.out.rows, args.out.columns, Combine{args});
}

}  // namespace zt::cuda
