#include "kernels/ops/rotary.hpp"
#include "kernels/cpu/simd/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

template <>
void run(Workers& workers, const RotaryArgs& args) {
  const Index half = args.table.columns / 2;
  workers.split(args.in.rows, args.in.columns, [&](Range tokens, int /*part*/) {
    const Vec direction = all(args.inverse ? -1 : 1);
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      const Row angles = row_of(args.table, args.table_row(token));
      const Row in = row_of(args.in, token);
      const Row out = row_of(args.out, token);
      const Index columns = args.in.columns;
      for (Index head = 0; 2 * half < args.head_dim && in.data != out.data && head < columns; head += args.head_dim) {
        copy_row(in, out, {head + (2 * half), head + args.head_dim});
      }
      for_spans({0, half}, [&](Span at) {
        const Vec cosine = angles[at];
        const Vec sine = angles[Span{at.first + half, at.count}] * direction;
        for (Index head = 0; head < columns; head += args.head_dim) {
          const Span low{head + at.first, at.count};
          const Span high{low.first + half, at.count};
          const Vec x = in[low];
          const Vec y = in[high];
          out.set(low, hn::NegMulAdd(y, sine, x * cosine));
          out.set(high, hn::MulAdd(x, sine, y * cosine));
        }
      });
    }
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
