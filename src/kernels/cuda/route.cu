#include "kernels/cuda/threads.cuh"
#include "kernels/ops/route.hpp"

namespace zt::cuda {

template <>
void run(const Queue& queue, const RouteArgs& args) {
  for_each_row(queue, args.scores.rows, args);
}

template <>
void run(const Queue& queue, const RouteBackwardArgs& args) {
  for_each_row(queue, args.scores.rows, args);
}

}  // namespace zt::cuda
