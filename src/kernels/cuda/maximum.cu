#include "kernels/cuda/maximum.cuh"
#include "kernels/ops/maximum.hpp"

namespace zt::cuda {
namespace {

struct Measure : MaximumArgs {
  __device__ void operator()(Place place) const {
    raise_maximum(maximum, load(values, place), place.count, DType::f32);
  }
};

}  // namespace

template <>
void run(const Queue& queue, const MaximumArgs& args) {
  clear_maximum(queue, args.maximum);
  for_each_pack(queue, args.values.rows, args.values.columns, Measure{args});
}

}  // namespace zt::cuda
