#include "kernels/ops/sinks.hpp"
#include "kernels/cpu/simd/sums.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

template <>
void run(Workers& workers, const SinksArgs& args) {
  const Index width = args.out.columns / args.sinks.columns;
  workers.split(args.out.rows, args.out.columns, [&](Range tokens, int /*part*/) {
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      const Row out = row_of(args.out, token);
      const Row gradient = row_of(args.out_gradient, token);
      for (Index head = 0; head < args.sinks.columns; ++head) {
        const Range columns = Range{0, width}.shifted(head * width);
        if (gradient) {
          const float dot = sum_over(columns, [&](Span at, Vec sum) { return hn::MulAdd(out[at], gradient[at], sum); });
          args.terms.floats(token)[head] = -args.share_of_sink(token, head) * dot;
          continue;
        }
        float& log_sum = args.log_sum_exp.floats(head)[token];
        const float larger = args.with_sink(log_sum, head);
        const Vec kept = all(std::exp(log_sum - larger));
        for_spans(columns, [&](Span at) { out.set(at, out[at] * kept); });
        log_sum = larger;
      }
    }
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
