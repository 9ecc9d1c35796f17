#include "kernels/cuda/threads.cuh"
#include "kernels/ops/unzip.hpp"

namespace zt::cuda {
namespace {

/// Its rows are the pairs of runs of all tokens.
struct Unzip : UnzipArgs {
  __device__ void operator()(Place place) const {
    const std::int64_t pairs = first.columns / width;
    const Place in_half{place.row / pairs, (place.row % pairs * width) + place.column, place.count};
    const Place early{in_half.row, (2 * in_half.column) - place.column, place.count};
    const Place late{early.row, early.column + width, place.count};
    if (inverse) {
      store(whole, early, load(first, in_half));
      store(whole, late, load(second, in_half));
    } else {
      store(first, in_half, load(whole, early));
      store(second, in_half, load(whole, late));
    }
  }
};

}  // namespace

template <>
void run(const Queue& queue, const UnzipArgs& args) {
  for_each_pack(queue, args.first.rows * (args.first.columns / args.width), args.width, Unzip{args});
}

}  // namespace zt::cuda
