#include "kernels/cpu/simd/activate.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

template <>
void run(Workers& workers, const ActivationArgs& args) {
  clear_maximum(args.maximum);
  for_rows(workers, args.in, [&](Index row, Range columns) {
    const Activation kind = args.activation;
    const Row in = row_of(args.in, row);
    const Row factor = row_of(args.factor, row);
    const Row out = row_of(args.out, row);
    for_spans(columns, [&](Span at) {
      const Vec value = activated(kind, in[at]).value;
      out.set(at, factor ? value * factor[at] : value);
    });
    raise_maximum(args.maximum, out, columns);
  });
}

template <>
void run(Workers& workers, const ActivationBackwardArgs& args) {
  clear_maximum(args.maximum);
  for_rows(workers, args.in, [&](Index row, Range columns) {
    const Activation kind = args.activation;
    const Row in = row_of(args.in, row);
    const Row factor = row_of(args.factor, row);
    const Row out_gradient = row_of(args.out_gradient, row);
    const Row in_gradient = row_of(args.in_gradient, row);
    const Row factor_gradient = row_of(args.factor_gradient, row);
    for_spans(columns, [&](Span at) {
      const Activated result = activated(kind, in[at]);
      const Vec gradient = out_gradient[at];
      in_gradient.set(at, (factor ? gradient * factor[at] : gradient) * result.slope);
      if (factor_gradient) factor_gradient.set(at, gradient * result.value);
    });
    raise_maximum(args.maximum, in_gradient, columns);
    if (factor_gradient) raise_maximum(args.maximum, factor_gradient, columns);
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
