#include "kernels/cuda/threads.cuh"
#include "kernels/ops/rotary.hpp"

namespace zt::cuda {
namespace {

/// Its rows are the heads of all tokens, and its columns the first half of what is rotated.
struct Rotate : RotaryArgs {
  __device__ void operator()(Place pairs) const {
    const std::int64_t half = table.columns / 2;
    const std::int64_t heads = in.columns / head_dim;
    const std::int64_t token = pairs.row / heads;
    const Place low{token, ((pairs.row - (token * heads)) * head_dim) + pairs.column, pairs.count};
    const Place high{token, low.column + half, pairs.count};
    const Pack cosines = load(table, {table_row(token), pairs.column, pairs.count});
    const Pack sines = load(table, {table_row(token), pairs.column + half, pairs.count});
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

/// Likewise, with the columns that are not rotated.
struct CopyUnrotated : RotaryArgs {
  __device__ void operator()(Place rest) const {
    const std::int64_t heads = in.columns / head_dim;
    const Place place{rest.row / heads, (rest.row % heads * head_dim) + table.columns + rest.column, rest.count};
    store(out, place, load(in, place));
  }
};

}  // namespace

template <>
void run(const Queue& queue, const RotaryArgs& args) {
  const std::int64_t heads = args.in.rows * (args.in.columns / args.head_dim);
  for_each_pack(queue, heads, args.table.columns / 2, Rotate{args});
  if (args.out.data != args.in.data)
    for_each_pack(queue, heads, args.head_dim - args.table.columns, CopyUnrotated{args});
}

}  // namespace zt::cuda
