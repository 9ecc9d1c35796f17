#include "kernels/ops/decay.hpp"
#include "kernels/cpu/simd/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

/// There is one element for each head, so scalar arithmetic will do.
template <>
void run(Workers& workers, const DecayArgs& args) {
  for_rows(workers, args.in, [&](Index row, Range columns) {
    for_spans(columns, [&](Span at) {
      float values[lanes];
      float slopes[lanes];
      store(row_of(args.in, row)[at] + row_of(args.bias, 0)[at], values);
      store(row_of(args.log_rate, 0)[at], slopes);
      for (Index lane = 0; lane < at.count; ++lane) {
        const DecayArgs::Element element = DecayArgs::at(values[lane], slopes[lane]);
        values[lane] = element.value;
        slopes[lane] = element.slope;
      }
      const Vec gradient = args.out_gradient ? row_of(args.out_gradient, row)[at] : all(1);
      row_of(args.out, row).set(at, load(values) * gradient);
      if (args.in_gradient) row_of(args.in_gradient, row).set(at, load(slopes) * gradient);
    });
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
