#include "kernels/cuda/threads.cuh"
#include "kernels/ops/sinks.hpp"

namespace zt::cuda {
namespace {

/// Its rows are the heads of all tokens.
struct Sink : SinksArgs {
  __device__ void operator()(Warp warp, std::int64_t row) const {
    const std::int64_t token = row / sinks.columns;
    const std::int64_t head = row % sinks.columns;
    const std::int64_t width = out.columns / sinks.columns;
    const Range columns{head * width, (head + 1) * width};
    if (out_gradient) {
      float dot = 0;
      warp.for_packs(token, columns, [&](Place place) {
        const Pack a = load(out, place);
        const Pack b = load(out_gradient, place);
        for_each_element([&](int i) { dot += a[i] * b[i]; });
      });
      dot = warp.sum(dot);
      if (warp.lane == 0) terms.floats(token)[head] = -share_of_sink(token, head) * dot;
      return;
    }
    const float log_sum = log_sum_exp.floats(head)[token];
    const float larger = with_sink(log_sum, head);
    const float kept = expf(log_sum - larger);
    warp.for_packs(token, columns, [&](Place place) {
      Pack pack = load(out, place);
      for_each_element([&](int i) { pack[i] *= kept; });
      store(out, place, pack);
    });
    warp.meet();
    if (warp.lane == 0) log_sum_exp.floats(head)[token] = larger;
  }
};

}  // namespace

template <>
void run(const Queue& queue, const SinksArgs& args) {
  for_each_row(queue, args.out.rows * args.sinks.columns, Sink{args});
}

}  // namespace zt::cuda
