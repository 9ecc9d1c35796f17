#include "kernels/cuda/threads.cuh"
#include "kernels/ops/experts.hpp"

namespace zt::cuda {
namespace {

/// A block for each expert.
ZT_KERNEL_OF(most_block_threads) count_assignments(const __grid_constant__ AssignArgs args, std::int32_t* counts) {
  int count = 0;
  for (std::int64_t token = thread_in_block(); token < args.routing.rows; token += blockDim.x)
    count += args.chose(token, static_cast<int>(blockIdx.x)) ? 1 : 0;
  count = reduce_block(count, Sum{});
  if (thread_in_block() == 0) counts[blockIdx.x] = count;
}

/// Likewise. A block goes through the tokens in order, a token to each thread at a time.
ZT_KERNEL_OF(most_block_threads)
number_assignments(const __grid_constant__ AssignArgs args, const std::int32_t* counts) {
  __shared__ int of_warp[most_block_threads / warp_threads];
  const Assignments& all = args.assignments;
  const auto expert = static_cast<int>(blockIdx.x);
  const int lane = thread_in_block() % warp_threads;
  const int warp = thread_in_block() / warp_threads;
  int next = 0;
  for (int earlier = thread_in_block(); earlier < expert; earlier += static_cast<int>(blockDim.x))
    next += counts[earlier];
  next = reduce_block(next, Sum{});
  if (thread_in_block() == 0) {
    if (expert == 0) all.bounds[0] = 0;
    all.bounds[expert + 1] = next + counts[expert];
  }
  for (std::int64_t first = 0; first < args.routing.rows; first += blockDim.x) {
    const std::int64_t token = first + thread_in_block();
    const bool chose = token < args.routing.rows && args.chose(token, expert);
    const unsigned votes = __ballot_sync(whole_warp, chose);
    __syncthreads();
    if (lane == 0) of_warp[warp] = __popc(votes);
    __syncthreads();
    int number = next + __popc(votes & ((1U << lane) - 1));
    for (int other = 0; other * warp_threads < static_cast<int>(blockDim.x); ++other) {
      number += other < warp ? of_warp[other] : 0;
      next += of_warp[other];
    }
    if (!chose) continue;
    int slot = 0;
    for (int earlier = 0; earlier < expert; ++earlier) slot += args.chose(token, earlier) ? 1 : 0;
    all.sources[number] = {static_cast<std::int32_t>(token), args.first_expert + expert};
    all.numbers[(token * all.most_per_token) + slot] = number + 1;
  }
}

struct CopyToRows : MoveRowsArgs {
  __device__ void operator()(Warp warp, std::int64_t row) const {
    if (row >= assignments.rows()) return;
    const std::int64_t token = assignments.source_of(row).token;
    warp.for_packs(row, {0, rows.columns}, [&](Place place) {
      store(rows, place, tokens ? load(tokens, in_row(token, place)) : Pack{{1, 1, 1, 1, 1, 1, 1, 1}});
    });
  }
};

struct SumIntoTokens : MoveRowsArgs {
  __device__ void operator()(Warp warp, std::int64_t token) const {
    if (accumulate && assignments.rows() == 0) return;
    warp.for_packs(token, {0, rows.columns}, [&](Place place) {
      Pack sum;
      for (int slot = 0; slot < assignments.most_per_token; ++slot) {
        const std::int64_t row = assignments.row_of(token, slot);
        if (row >= 0) sum += load(rows, in_row(row, place));
      }
      store_or_add(tokens, place, sum, accumulate);
    });
  }
};

/// A pack of the result comes from two of `in`: one of each half, or two neighbours if gate and up alternate.
template <bool Alternates>
struct Gate : ExpertGateArgs {
  __device__ void operator()(Warp warp, std::int64_t row) const {
    if (row >= assignments.rows()) return;
    const Assignments::Source source = assignments.source_of(row);
    const float weight = routing.floats(source.token)[source.expert];
    float for_weight = 0;
    warp.for_packs(row, {0, out.columns}, [&](Place place) {
      const std::int64_t end = 2 * (place.column + place.count);
      const Place early = Alternates ? place_at(row, 2 * place.column, end) : place;
      const Place late = Alternates ? place_at(row, (2 * place.column) + pack_size, end)
                                    : Place{row, out.columns + place.column, place.count};
      Pack first = load(in, early);
      Pack second = load(in, late);
      Pack result = load_optional(out_gradient, place);
      for_each_element([&](int i) {
        Pack& pair = 2 * i < pack_size ? first : second;
        float& before = Alternates ? pair[2 * i % pack_size] : first[i];
        float& up = Alternates ? pair[(2 * i % pack_size) + 1] : second[i];
        const Result opened = of(before, up);
        for_weight += result[i] * opened.value;
        before = result[i] * weight * opened.by_gate;
        up = result[i] * weight * opened.by_up;
        result[i] = opened.value * weight;
      });
      store(out, place, result);
      if (!out_gradient) return;
      store(in_gradient, early, first);
      store(in_gradient, late, second);
    });
    for_weight = warp.sum(for_weight);
    if (routing_gradient && warp.lane == 0) routing_gradient.floats(source.token)[source.expert] = for_weight;
  }
};

}  // namespace

template <>
void run(const Queue& queue, const AssignArgs& args) {
  const Assignments& all = args.assignments;
  require_workspace(queue.workspace.count / all.experts);
  auto* const counts = static_cast<std::int32_t*>(queue.workspace.data);
  const Grid grid{.x = all.experts,
                  .threads = static_cast<int>(std::min<std::int64_t>(
                      round_up(ceil_div(args.routing.rows, 4), warp_threads), most_block_threads))};
  clear(queue, {all.numbers, DType::i32, args.routing.rows * all.most_per_token});
  launch(queue, grid, count_assignments, args, counts);
  launch(queue, grid, number_assignments, args, counts);
}

template <>
void run(const Queue& queue, const MoveRowsArgs& args) {
  args.back ? for_each_row(queue, args.tokens.rows, SumIntoTokens{args})
            : for_each_row(queue, args.rows.rows, CopyToRows{args});
}

template <>
void run(const Queue& queue, const ExpertGateArgs& args) {
  args.gate.limit == 0 ? for_each_row(queue, args.out.rows, Gate<false>{args})
                       : for_each_row(queue, args.out.rows, Gate<true>{args});
}

}  // namespace zt::cuda
