#include "kernels/ops/add.hpp"
#include "kernels/cpu/simd/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

template <>
void run(Workers& workers, const CombineArgs& args) {
  const float factor = args.a_scale * (args.a_factor ? hn::GetLane(row_of(args.a_factor, 0)[Span{0, 1}]) : 1);
  for_rows(workers, args.out, [&](Index row, Range columns) {
    const Row out = row_of(args.out, row);
    const Row a = row_of(args.a, row);
    const Row b = row_of(args.b, row);
    const Vec a_scale = all(factor);
    const Vec b_scale = all(args.b_scale);
    if (!b && factor == 1) {
      copy_row(a, out, columns);
    } else {
      for_spans(columns, [&](Span at) {
        const Vec scaled = a[at] * a_scale;
        out.set(at, b ? hn::MulAdd(b[at], b_scale, scaled) : scaled);
      });
    }
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
