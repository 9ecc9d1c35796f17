#include <algorithm>

#include "kernels/cuda/threads.cuh"
#include "kernels/ops/column_sum.hpp"
#include "kernels/ops/convolution.hpp"

namespace zt::cuda {
namespace {

/// Its rows are the taps.
struct SortByTap {
  Matrix weight, by_tap;

  __device__ void operator()(Place place) const {
    Pack pack;
    for_each_element([&](int i) {
      pack[i] = load(weight, {0, ((place.column + i) * by_tap.rows) + place.row, i < place.count ? 1 : 0})[0];
    });
    store(by_tap, place, pack);
  }
};

struct Convolve : ConvolutionArgs {
  Matrix by_tap;

  __device__ void operator()(Place place) const {
    Pack sum;
    for (std::int64_t distance = 0; distance < by_tap.rows && source(place.row, distance) >= 0; ++distance) {
      const Pack x = load(in, in_row(source(place.row, distance), place));
      const Pack factors = load(by_tap, in_row(by_tap.rows - 1 - distance, place));
      for_each_element([&](int i) { sum[i] += x[i] * factors[i]; });
    }
    store(out, place, sum);
  }
};

/// Its rows are the taps of each part of the tokens.
struct SumTaps : ConvolutionBackwardArgs {
  Matrix partial_sums;
  std::int64_t part_tokens;

  __device__ void operator()(Place place) const {
    const std::int64_t taps = weight_gradient.columns / in.columns;
    const std::int64_t part = place.row / taps;
    const std::int64_t distance = place.row % taps;
    Pack sum;
    for (std::int64_t token = part * part_tokens; token < (part + 1) * part_tokens && token < in.rows; ++token) {
      if (positions[token] < distance) continue;
      const Pack x = load(in, in_row(token - distance, place));
      const Pack gradient = load(out_gradient, in_row(token, place));
      for_each_element([&](int i) { sum[i] += x[i] * gradient[i]; });
    }
    float* const into = static_cast<float*>(partial_sums.data) + (part * partial_sums.stride) + (taps - 1 - distance);
    for_each_element([&](int i) {
      if (i < place.count) into[(place.column + i) * taps] = sum[i];
    });
  }
};

}  // namespace

template <>
void run(const Queue& queue, const ConvolutionArgs& args) {
  const std::int64_t columns = args.in.columns;
  const Matrix by_tap{queue.workspace.data, args.weight.dtype, args.taps(), columns, round_up(columns, pack_size)};
  require_workspace(queue.workspace.count / (by_tap.rows * by_tap.stride));
  for_each_pack(queue, by_tap.rows, columns, SortByTap{args.weight, by_tap});
  for_each_pack(queue, args.in.rows, columns, Convolve{args, by_tap});
}

template <>
void run(const Queue& queue, const ConvolutionBackwardArgs& args) {
  constexpr std::int64_t least_part_tokens = 32;
  const std::int64_t elements = args.weight_gradient.columns;
  const std::int64_t stride = round_up(elements, pack_size);
  require_workspace(queue.workspace.count / stride);
  const std::int64_t parts =
      std::clamp<std::int64_t>(args.in.rows / least_part_tokens, 1, queue.workspace.count / stride);
  const Matrix partial_sums{queue.workspace.data, DType::f32, parts, elements, stride};
  for_each_pack(queue, parts * (elements / args.in.columns), args.in.columns,
                SumTaps{args, partial_sums, ceil_div(args.in.rows, parts)});
  Queue rest = queue;
  rest.workspace = queue.workspace.slice({parts * stride, queue.workspace.count});
  run(rest, ColumnSumArgs{args.weight_gradient, partial_sums, args.accumulate});
}

}  // namespace zt::cuda
