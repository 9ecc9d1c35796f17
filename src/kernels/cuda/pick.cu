#include "kernels/cuda/threads.cuh"
#include "kernels/ops/pick.hpp"

namespace zt::cuda {
namespace {

/// Its rows are the heads of all tokens.
struct Pick : PickArgs {
  /// What a strand brings to a pack of a head, from the head that starts at `source`.
  __device__ __forceinline__ void add(const Strand& strand, Place place, Place source, Pack& sum) const {
    const auto first = static_cast<int>(place.column) - strand.to;
    if (strand.from_step == 1 && strand.to_step == 1 && first >= 0 && first + place.count <= strand.count) {
      sum += load(in, {source.row, source.column + strand.from + first, place.count});
      return;
    }
    for_each_element([&](int i) {
      const int number = (first + i) / strand.to_step;
      if (first + i < 0 || (first + i) % strand.to_step != 0 || number >= strand.count) return;
      sum[i] += in.at(source.row, source.column + strand.from + (number * strand.from_step));
    });
  }

  __device__ void operator()(Place place) const {
    const std::int64_t heads = out.columns / picking.to_width;
    const Place target{place.row / heads, (place.row % heads * picking.to_width) + place.column, place.count};
    Pack sum = load_optional(addend, target);
    const Range sources = sources_of(place.row % heads);
    for (std::int64_t head = sources.begin; head < sources.end; ++head) {
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        if (picking.strands[i].count > 0)
          add(picking.strands[i], place, {target.row, head * picking.from_width, 0}, sum);
      }
    }
    store(out, target, sum);
  }
};

}  // namespace

template <>
void run(const Queue& queue, const PickArgs& args) {
  const std::int64_t width = args.picking.to_width;
  for_each_pack(queue, args.out.rows * (args.out.columns / width), width, Pick{args});
}

}  // namespace zt::cuda
