// RMS and layer norm. A run is what is normalised together: a row, or one head of it. A team of threads shares a run,
// a pack to each, which stays in registers through all passes. Only a run of more than 8,192 elements is read again,
// from the cache.

#include <algorithm>

#include "kernels/cuda/maximum.cuh"
#include "kernels/ops/column_sum.hpp"
#include "kernels/ops/norm.hpp"

namespace zt::cuda {
namespace {

/// The team of a run that has more packs than a block has threads. It needs twice the registers.
constexpr int wide_team = most_block_threads / 2;

struct Runs {
  std::int64_t count;
  std::int64_t in_row;
  std::int64_t width;
  int team;  ///< The threads that share a run: a power of two up to a warp, or else a whole block.

  [[nodiscard]] ZT_PORTABLE int threads() const { return team > warp_threads ? team : block_threads; }
  [[nodiscard]] ZT_PORTABLE int in_block() const { return threads() / team; }

  /// Counts through the grid.
  [[nodiscard]] __device__ std::int64_t own_team() const {
    return (static_cast<std::int64_t>(blockIdx.x) * in_block()) + (thread_in_block() / team);
  }
  /// Where this thread's first pack is within a run.
  [[nodiscard]] __device__ int own_offset() const { return (thread_in_block() % team) * pack_size; }

  /// The pack at `offset` within a run. It is empty beyond the run's end, and in a run that does not exist.
  [[nodiscard]] __device__ Place place(std::int64_t run, std::int64_t offset) const {
    if (run >= count || offset >= width) return {0, 0, 0};
    const std::int64_t row = in_row == 1 ? run : run / in_row;
    const std::int64_t first = (run - (row * in_row)) * width;
    return place_at(row, first + offset, first + width);
  }

  /// Calls body(offset) for each of this thread's packs but the first.
  template <bool Wide, class Body>
  __device__ __forceinline__ void for_further_packs(Body body) const {
    if constexpr (Wide) {
      for (int offset = own_offset() + (team * pack_size); offset < width; offset += team * pack_size) body(offset);
    }
  }

  [[nodiscard]] __device__ float mean(float own_sum) const {
    const float sum = team > warp_threads ? reduce_block(own_sum, Sum{}) : reduce_lanes(own_sum, team, Sum{});
    return sum / static_cast<float>(width);
  }
  [[nodiscard]] bool wide() const { return width > std::int64_t{team} * pack_size; }
};

Runs runs_of(const Matrix& in, const Matrix& weight) {
  const std::int64_t packs = ceil_div(weight.columns, pack_size);
  std::int64_t team = 1;
  while (team < std::min<std::int64_t>(packs, warp_threads)) team *= 2;
  if (packs > warp_threads) team = packs > most_block_threads ? wide_team : round_up(packs, warp_threads);
  const std::int64_t in_row = in.columns / weight.columns;
  return {in.rows * in_row, in_row, weight.columns, static_cast<int>(team)};
}

__device__ __forceinline__ float sum_of(const Pack& x) {
  float sum = 0;
  for_each_element([&](int i) { sum += x[i]; });
  return sum;
}

__device__ __forceinline__ float dot(const Pack& a, const Pack& b) {
  float sum = 0;
  for_each_element([&](int i) { sum += a[i] * b[i]; });
  return sum;
}

__device__ __forceinline__ Pack times(Pack a, const Pack& b) {
  for_each_element([&](int i) { a[i] *= b[i]; });
  return a;
}

/// The weight plus its offset.
template <class Args>
__device__ __forceinline__ Pack gain_at(const Args& args, Place place) {
  Pack gain = load_optional(args.weight, place);
  for_each_element([&](int i) { gain[i] += args.offset; });
  return gain;
}

/// The normalised value of x is (x - mean) * scale.
struct Moments {
  float mean = 0;
  float scale = 1;

  [[nodiscard]] __device__ Pack normalised(Pack x, Place place) const {
    for_each_element([&](int i) { x[i] = i < place.count ? (x[i] - mean) * scale : 0.0F; });
    return x;
  }
};

/// `own` is this thread's first pack of `in`. A layer norm takes two passes, since x^2 - mean^2 would cancel.
template <bool Wide>
__device__ __forceinline__ Moments moments_of(const Runs& runs, std::int64_t run, NormKind kind, float eps,
                                              const Matrix& in, const Pack& own) {
  Moments moments;
  if (kind == NormKind::layer) {
    float sum = sum_of(own);
    runs.for_further_packs<Wide>([&](int offset) { sum += sum_of(load(in, runs.place(run, offset))); });
    moments.mean = runs.mean(sum);
  }
  const auto squares_of = [&](const Pack& x, Place place) {
    const Pack centred = moments.normalised(x, place);
    return dot(centred, centred);
  };
  float squares = squares_of(own, runs.place(run, runs.own_offset()));
  runs.for_further_packs<Wide>([&](int offset) {
    const Place place = runs.place(run, offset);
    squares += squares_of(load(in, place), place);
  });
  moments.scale = rsqrtf(runs.mean(squares) + eps);
  return moments;
}

/// `normalised` is args.sum where there is a residual, and else args.in.
template <bool Wide>
ZT_KERNEL_OF(most_block_threads)
normalise(const __grid_constant__ NormArgs args, const __grid_constant__ Matrix normalised,
          const __grid_constant__ Runs runs) {
  const std::int64_t run = runs.own_team();
  const auto add_residual = [&](int offset) {
    const Place place = runs.place(run, offset);
    Pack x = load(args.in, place);
    if (!args.residual) return x;
    x += load(args.residual, place);
    store(args.sum, place, x);
    for_each_element([&](int i) { x[i] = rounded(x[i], args.sum.dtype); });
    return x;
  };
  const Pack own = add_residual(runs.own_offset());
  if (args.residual) runs.for_further_packs<Wide>(add_residual);
  const Moments moments = moments_of<Wide>(runs, run, args.kind, args.eps, normalised, own);
  const auto finish = [&](int offset, const Pack& x) {
    const Place place = runs.place(run, offset);
    Pack result = times(moments.normalised(x, place), gain_at(args, runs.place(0, offset)));
    result += load_optional(args.bias, runs.place(0, offset));
    store_measured(args.out, place, result, args.maximum);
  };
  finish(runs.own_offset(), own);
  runs.for_further_packs<Wide>([&](int offset) { finish(offset, load(normalised, runs.place(run, offset))); });
}

/// Where the backward leaves its sums of the parameters' gradients: a row for each team.
struct PartialSums {
  Matrix weight, bias;
};

__device__ __forceinline__ void fetch_pack(const Matrix& matrix, Place place) {
  if (!matrix) return;
  fetch_ahead(static_cast<const char*>(matrix.data) +
              (((place.row * matrix.stride) + place.column) * size_of(matrix.dtype)));
}

/// A team takes one run after another, and each thread sums its own columns' gradients over them: in registers, unless
/// the runs are wide. With n the normalised input and g = out_gradient * weight, the input's gradient is
/// scale * (g - mean(g) - n * mean(g * n)), without the second term for an RMS norm.
template <bool Wide>
ZT_KERNEL_OF(Wide ? wide_team : most_block_threads)
normalise_backward(const __grid_constant__ NormBackwardArgs args, const __grid_constant__ Runs runs,
                   const __grid_constant__ PartialSums sums) {
  const int teams = static_cast<int>(gridDim.x) * runs.in_block();
  const auto team = static_cast<int>(runs.own_team());
  Pack for_weight;
  Pack for_bias;
  // A block's teams all take the same number of rounds.
  for (std::int64_t first = 0; first < runs.count; first += teams) {
    const std::int64_t run = first + team;
    const Place own = runs.place(run, runs.own_offset());
    const Place next = runs.place(run + teams, runs.own_offset());
    fetch_pack(args.in, next);
    fetch_pack(args.out_gradient, next);
    fetch_pack(args.residual_gradient, next);

    Pack n = load(args.in, own);
    const Moments moments = moments_of<Wide>(runs, run, args.kind, args.eps, args.in, n);
    float shift = 0;
    float slope = 0;
    // Takes a pack's share of all sums, and returns its g.
    const auto first_pass = [&](int offset, const Pack& normalised) {
      const Pack gradient = load(args.out_gradient, runs.place(run, offset));
      const Place in_weight = runs.place(0, offset);
      if constexpr (Wide) {
        if (sums.weight) store_or_add(sums.weight, in_row(team, in_weight), times(gradient, normalised), run != team);
        if (sums.bias) store_or_add(sums.bias, in_row(team, in_weight), gradient, run != team);
      } else {
        for_weight += times(gradient, normalised);
        for_bias += gradient;
      }
      const Pack g = times(gradient, gain_at(args, in_weight));
      shift += sum_of(g);
      slope += dot(g, normalised);
      return g;
    };
    const auto normalised_at = [&](Place place) { return moments.normalised(load(args.in, place), place); };
    n = moments.normalised(n, own);
    const Pack own_g = first_pass(runs.own_offset(), n);
    runs.for_further_packs<Wide>([&](int offset) { first_pass(offset, normalised_at(runs.place(run, offset))); });
    if (!args.in_gradient) continue;

    shift = args.kind == NormKind::layer ? runs.mean(shift) : 0.0F;
    slope = runs.mean(slope);
    const auto second_pass = [&](Place place, const Pack& normalised, Pack g) {
      for_each_element([&](int i) { g[i] = moments.scale * (g[i] - shift - (normalised[i] * slope)); });
      g += load_optional(args.residual_gradient, place);
      store_measured(args.in_gradient, place, g, args.maximum);
    };
    second_pass(own, n, own_g);
    runs.for_further_packs<Wide>([&](int offset) {
      const Place place = runs.place(run, offset);
      second_pass(place, normalised_at(place),
                  times(load(args.out_gradient, place), gain_at(args, runs.place(0, offset))));
    });
  }
  if constexpr (!Wide) {
    const Place own = in_row(team, runs.place(0, runs.own_offset()));
    if (sums.weight) store(sums.weight, own, for_weight);
    if (sums.bias) store(sums.bias, own, for_bias);
  }
}

}  // namespace

template <>
void run(const Queue& queue, const NormArgs& args) {
  clear_maximum(queue, args.maximum);
  const Runs runs = runs_of(args.in, args.weight);
  launch(queue, {.x = ceil_div(runs.count, runs.in_block()), .threads = runs.threads()},
         runs.wide() ? normalise<true> : normalise<false>, args, args.residual ? args.sum : args.in, runs);
}

template <>
void run(const Queue& queue, const NormBackwardArgs& args) {
  clear_maximum(queue, args.maximum);
  const Runs runs = runs_of(args.in, args.weight);
  const std::int64_t stride = round_up(runs.width, pack_size);
  const std::int64_t gradients = (args.weight_gradient ? 1 : 0) + (args.bias_gradient ? 1 : 0);
  // As many as are resident at once; more would only add partial sums.
  std::int64_t blocks =
      std::min<std::int64_t>(ceil_div(runs.count, runs.in_block()),
                             std::int64_t{queue.multiprocessors} * (most_block_threads / runs.threads()));
  if (gradients > 0) {
    const std::int64_t blocks_that_fit = queue.workspace.count / (gradients * runs.in_block() * stride);
    require_workspace(blocks_that_fit);
    blocks = std::min(blocks, blocks_that_fit);
  }

  Queue rest = queue;
  const auto take_rows_for = [&](const Matrix& gradient) {
    if (!gradient) return Matrix{};
    const Matrix rows{rest.workspace.data, DType::f32, blocks * runs.in_block(), runs.width, stride};
    rest.workspace = rest.workspace.slice({rows.rows * stride, rest.workspace.count});
    return rows;
  };
  const PartialSums sums{take_rows_for(args.weight_gradient), take_rows_for(args.bias_gradient)};
  launch(queue, {.x = blocks, .threads = runs.threads()},
         runs.wide() ? normalise_backward<true> : normalise_backward<false>, args, runs, sums);
  if (sums.weight) run(rest, ColumnSumArgs{args.weight_gradient, sums.weight, args.accumulate});
  if (sums.bias) run(rest, ColumnSumArgs{args.bias_gradient, sums.bias, args.accumulate});
}

}  // namespace zt::cuda
