#include "kernels/cuda/threads.cuh"
#include "kernels/ops/zero.hpp"

namespace zt::cuda {

template <>
void run(const Queue& queue, const ZeroArgs& args) {
  clear(queue, args.values);
}

}  // namespace zt::cuda
