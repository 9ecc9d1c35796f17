#include "kernels/cuda/threads.cuh"
#include "kernels/ops/rotary.hpp"

namespace zt::cuda {
namespace {

/// Its rows are the heads of all tokens, and its columns the first half of a head.
struct Rotate : RotaryArgs {
  __device__ void operator()(Place pairs) const {
    const std::int64_t half = table.columns / 2;
    const std::int64_t heads = in.columns / table.columns;
    const std::int64_t token = pairs.row / heads;
    const Place low{token, ((pairs.row - (token * heads)) * table.columns) + pairs.column, pairs.count};
    const Place high{token, low.column + half, pairs.count};
    const Pack cosines = load(table, {positions[token], pairs.column, pairs.count});
    const Pack sines = load(table, {positions[token], pairs.column + half, pairs.count});
    Pack x = load(in, low);
    Pack y = load(in, high);
    for_each_element([&](int i) {
      const float sine = inverse ? -sines[i] : sines[i];
      const float rotated_x = (x[i] * cosines[i]) - (y[i] * sine);
      y[i] = (y[i] * cosines[i]) + (x[i] * sine);
      x[i] = rotated_x;
    });
    store(out, low, x);
    store(out, high, y);
  }
};

}  // namespace

template <>
void run(const Queue& queue, const RotaryArgs& args) {
  const std::int64_t head_dim = args.table.columns;
  for_each_pack(queue, args.in.rows * (args.in.columns / head_dim), head_dim / 2, Rotate{args});
}

}  // namespace zt::cuda
