#include <cuda_pipeline_primitives.h>

#include <cfloat>

#include "kernels/cuda/sums.cuh"
#include "kernels/ops/cross_entropy.hpp"

namespace zt::cuda {
namespace {

/// Calls body(place) for this thread's share of some columns of a row that its block has to itself.
template <class Body>
__device__ __forceinline__ void for_own_packs(std::int64_t row, Range columns, Body body) {
  for (std::int64_t column = columns.begin + (thread_in_block() * pack_size); column < columns.end;
       column += static_cast<std::int64_t>(blockDim.x) * pack_size) {
    body(place_at(row, column, columns.end));
  }
}

/// A row of logits, read from the GPU's memory once. Its first `held.columns` are kept in shared memory, where each
/// thread touches only its own packs. The rest, if there is any, is small enough to come back from the level-2 cache.
struct LogitsRow {
  const Matrix& logits;
  std::int64_t row;
  Matrix held;

  /// Starts the copies, which take no registers, so all of them are in flight at once.
  __device__ void fetch() const {
    const std::int64_t width = size_of(logits.dtype);
    for_own_packs(row, {0, held.columns}, [&](Place place) {
      const char* from = static_cast<const char*>(logits.data) + (((row * logits.stride) + place.column) * width);
      if (!is_whole(from, place.count)) return store(held, in_row(0, place), load(logits, place));
      for (std::int64_t byte = 0; byte < pack_size * width; byte += sizeof(uint4)) {
        __pipeline_memcpy_async(static_cast<char*>(held.data) + (place.column * width) + byte, from + byte,
                                sizeof(uint4));
      }
    });
    __pipeline_commit();
  }

  /// Calls body(place, pack) for this thread's share.
  template <class Body>
  __device__ __forceinline__ void each(Body body) const {
    for_own_packs(row, {held.columns, logits.columns}, [&](Place place) { body(place, load(logits, place)); });
    __pipeline_wait_prior(0);
    for_own_packs(row, {0, held.columns}, [&](Place place) { body(place, load(held, in_row(0, place))); });
  }
};

/// cap * tanh(x / cap), or without a cap nothing at all.
template <bool Capped>
struct Cap {
  float cap;

  __device__ __forceinline__ Pack operator()(Pack x) const {
    if constexpr (Capped) for_each_element([&](int i) { x[i] = cap * tanhf(x[i] * (1 / cap)); });
    return x;
  }
  [[nodiscard]] __device__ __forceinline__ float slope_at(float capped) const {
    return Capped ? (cap - capped) * (cap + capped) * (1 / (cap * cap)) : 1;
  }
};

/// The softmax of x is exp(x - peak) / sum.
using Softmax = PartialCrossEntropyArgs::Softmax;

/// The fast exponential is good to 2 + 1.2 |x| units in the last place: its error grows only where the result vanishes.
template <bool Capped>
__device__ __forceinline__ Softmax softmax_of(const LogitsRow& row, Cap<Capped> capped) {
  Softmax own{-FLT_MAX, 0};  // Finite, so that a logit of minus infinity gives 0 and not NaN.
  row.each([&](Place place, const Pack& logits) {
    const Pack pack = capped(logits);
    float peak = own.peak;
    for_each_element([&](int i) { peak = i < place.count ? fmaxf(peak, pack[i]) : peak; });
    own = {peak, own.sum * __expf(own.peak - peak)};
    for_each_element([&](int i) { own.sum += i < place.count ? __expf(pack[i] - peak) : 0.0F; });
  });
  const float peak = reduce_block(own.peak, Max{}, -FLT_MAX);
  return {peak, reduce_block(own.sum * __expf(own.peak - peak), Sum{})};
}

/// Replaces a row by `scale` times its loss's gradient. The label's column may lie outside it.
template <bool Capped>
__device__ __forceinline__ void store_gradient(const LogitsRow& row, Cap<Capped> capped, Softmax softmax,
                                               std::int64_t label, float scale) {
  const float share = 1 / softmax.sum;
  row.each([&](Place place, const Pack& uncapped) {
    Pack pack = capped(uncapped);
    const auto at_label = static_cast<int>(label - place.column);
    for_each_element([&](int i) {
      pack[i] =
          scale * capped.slope_at(pack[i]) * ((__expf(pack[i] - softmax.peak) * share) - (i == at_label ? 1.0F : 0.0F));
    });
    store(row.logits, place, pack);
  });
}

__device__ __forceinline__ float noted(const CrossEntropyArgs& args, std::int64_t index, float loss) {
  if (args.losses != nullptr && thread_in_block() == 0) args.losses[index] = loss;
  return loss;
}

__device__ __forceinline__ void skip_row(const CrossEntropyArgs& args, std::int64_t index) {
  noted(args, index, 0);
  if (args.gradient_scale == nullptr) return;
  for_own_packs(index, {0, args.logits.columns}, [&](Place place) { store(args.logits, place, Pack{}); });
}

template <bool Capped>
ZT_KERNEL find_partial_softmax(const __grid_constant__ PartialSoftmaxArgs args) {
  const std::int64_t index = blockIdx.x;
  const Softmax softmax =
      args.labels[index] < 0 ? Softmax{} : softmax_of(LogitsRow{args.logits, index, {}}, Cap<Capped>{args.cap});
  if (thread_in_block() != 0) return;
  static_cast<float*>(args.part.data)[2 * index] = softmax.peak;
  static_cast<float*>(args.part.data)[(2 * index) + 1] = softmax.sum;
}

template <bool Capped>
ZT_KERNEL sum_partial_cross_entropy(const __grid_constant__ PartialCrossEntropyArgs args, double* partial_sums) {
  const Cap<Capped> capped{args.cap};
  double loss = 0;
  for (std::int64_t index = blockIdx.x; index < args.logits.rows; index += gridDim.x) {
    if (args.labels[index] < 0) {
      skip_row(args, index);
      continue;
    }
    const Softmax softmax = args.softmax_at(index);
    const std::int64_t label = args.labels[index] - args.first_label;
    const bool has_label = label >= 0 && label < args.logits.columns;
    loss += noted(args, index,
                  has_label ? logf(softmax.sum) + (softmax.peak - capped(load(args.logits, {index, label, 1}))[0]) : 0);
    __syncthreads();  // Another thread may now overwrite the label's logit.
    if (args.gradient_scale != nullptr)
      store_gradient(LogitsRow{args.logits, index, {}}, capped, softmax, label, args.scale_at(index));
  }
  if (thread_in_block() == 0) partial_sums[blockIdx.x] = loss;
}

struct LossArgs : CrossEntropyArgs {
  std::int64_t held_columns;
};

/// A block takes one row at a time.
template <bool Capped>
ZT_KERNEL_OF(most_block_threads)
sum_cross_entropy(const __grid_constant__ LossArgs args, double* partial_sums) {
  const Matrix& logits = args.logits;
  const Cap<Capped> capped{args.cap};
  double loss = 0;
  for (std::int64_t index = blockIdx.x; index < logits.rows; index += gridDim.x) {
    const std::int32_t label = args.labels[index];
    if (label < 0) {
      skip_row(args, index);
      continue;
    }
    const LogitsRow row{logits, index, {dynamic_shared_memory(), logits.dtype, 1, args.held_columns, 0}};
    row.fetch();
    // Read before the barriers in softmax_of, after which another thread may overwrite it.
    const float label_logit = capped(load(logits, {index, label, 1}))[0];
    const Softmax softmax = softmax_of(row, capped);
    loss += noted(args, index, logf(softmax.sum) + (softmax.peak - label_logit));
    if (args.gradient_scale != nullptr) store_gradient(row, capped, softmax, label, args.scale_at(index));
  }
  if (thread_in_block() == 0) partial_sums[blockIdx.x] = loss;
}

}  // namespace

template <>
void run(const Queue& queue, const CrossEntropyArgs& args) {
  // The reductions have a little shared memory of their own.
  constexpr std::int64_t reserved_bytes = 1024;
  constexpr std::int64_t least_packs_per_thread = 4;
  const Matrix& logits = args.logits;
  const std::int64_t width = size_of(logits.dtype);
  const std::int64_t held =
      std::min(logits.columns, (queue.shared_bytes - reserved_bytes) / (pack_size * width) * pack_size);
  const std::int64_t threads = round_up(ceil_div(logits.columns, least_packs_per_thread * pack_size), warp_threads);
  const Grid grid{.x = logits.rows,
                  .threads = static_cast<int>(std::min<std::int64_t>(threads, most_block_threads)),
                  .shared_bytes = held * width};
  add_over_blocks(queue, grid, args.cap > 0 ? sum_cross_entropy<true> : sum_cross_entropy<false>, LossArgs{args, held},
                  args.loss_sum);
}

template <>
void run(const Queue& queue, const PartialSoftmaxArgs& args) {
  launch(queue, {args.logits.rows}, args.cap > 0 ? find_partial_softmax<true> : find_partial_softmax<false>, args);
}

template <>
void run(const Queue& queue, const PartialCrossEntropyArgs& args) {
  add_over_blocks(queue, {args.logits.rows},
                  args.cap > 0 ? sum_partial_cross_entropy<true> : sum_partial_cross_entropy<false>, args,
                  args.loss_sum);
}

}  // namespace zt::cuda
