#include "kernels/cuda/threads.cuh"
#include "kernels/ops/dropout.hpp"
#include "support/random.hpp"

namespace zt::cuda {
namespace {

struct Drop : DropoutArgs {
  std::uint32_t threshold;
  float kept_scale;

  __device__ void operator()(Place place) const {
    const std::uint64_t line = threshold == 0 ? 0 : mask.key_of_token(place.row, sequence_length);
    const Pack x = load(in, place);
    Pack result = load_optional(residual, place);
    for_each_element([&](int i) {
      const bool kept = dropout_bits(line, static_cast<std::uint32_t>(place.column + i)) >= threshold;
      result[i] += kept ? x[i] * kept_scale : 0.0F;
    });
    store(out, place, result);
  }
};

}  // namespace

template <>
void run(const Queue& queue, const DropoutArgs& args) {
  const float probability = args.mask.probability;
  for_each_pack(queue, args.in.rows, args.in.columns,
                Drop{args, dropout_threshold(probability), 1 / (1 - probability)});
}

}  // namespace zt::cuda
