#include "kernels/ops/convolution.hpp"
#include "kernels/cpu/simd/sums.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

template <>
void run(Workers& workers, const ConvolutionArgs& args) {
  const Index taps = args.taps();
  const Index columns = args.in.columns;
  const Index stride = round_up(columns, lanes) + lanes;
  workers.split(args.in.rows, args.weight.columns, [&](Range tokens, int part) {
    float* const by_tap = workers.scratch(part, (taps + 1) * stride);
    float* const sums = by_tap + (taps * stride);
    transpose({args.weight.data, args.weight.dtype, columns, taps, taps}, by_tap, stride);
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      std::fill_n(sums, stride, 0.0F);
      for (Index distance = 0; distance < taps && args.source(token, distance) >= 0; ++distance) {
        const Row in = row_of(args.in, args.source(token, distance));
        const float* const weight = by_tap + ((taps - 1 - distance) * stride);
        for_spans({0, columns}, [&](Span at) {
          store(hn::MulAdd(in[at], load(weight + at.first), load(sums + at.first)), sums + at.first);
        });
      }
      copy_row({sums}, row_of(args.out, token), {0, columns});
    }
  });
}

template <>
void run(Workers& workers, const ConvolutionBackwardArgs& args) {
  const Index columns = args.in.columns;
  const Index taps = args.weight_gradient.columns / columns;
  const Index stride = round_up(columns, lanes);
  const Index room = (taps * stride) + lanes;
  const int parts = workers.split(args.in.rows, taps * columns, [&](Range tokens, int part) {
    float* const by_column = zeroed_scratch(workers, part, 2 * room);
    float* const by_tap = by_column + room;
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      const Row gradient = row_of(args.out_gradient, token);
      for (Index distance = 0; distance < taps && distance <= args.positions[token]; ++distance) {
        const Row in = row_of(args.in, token - distance);
        float* const sums = by_tap + ((taps - 1 - distance) * stride);
        for_spans({0, columns},
                  [&](Span at) { store(hn::MulAdd(in[at], gradient[at], load(sums + at.first)), sums + at.first); });
      }
    }
    transpose({by_tap, DType::f32, taps, columns, stride}, by_column, taps);
  });
  add_up_parts(workers, parts, 0, args.weight_gradient, args.accumulate);
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
