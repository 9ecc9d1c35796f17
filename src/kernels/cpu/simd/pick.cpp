#include "kernels/ops/pick.hpp"
#include "kernels/cpu/simd/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

template <>
void run(Workers& workers, const PickArgs& args) {
  const Picking& picking = args.picking;
  workers.split(args.out.rows, args.in.columns + args.out.columns, [&](Range rows, int part) {
    float* const in = workers.scratch(part, args.in.columns + args.out.columns);
    float* const out = in + args.in.columns;
    const Index from_heads = args.in.columns / picking.from_width;
    const Index to_heads = args.out.columns / picking.to_width;
    const Index from_stride = from_heads > 1 ? picking.from_width : 0;
    const Index to_stride = to_heads > 1 ? picking.to_width : 0;
    for (Index row = rows.begin; row < rows.end; ++row) {
      copy_row(row_of(args.in, row), {in}, {0, args.in.columns});
      std::fill_n(out, args.out.columns, 0.0F);
      if (args.addend) copy_row(row_of(args.addend, row), {out}, {0, args.out.columns});
      for (const Strand& strand : picking.strands) {
        for (Index head = 0; head < std::max(from_heads, to_heads) && strand.count > 0; ++head) {
          const float* const from = in + (head * from_stride) + strand.from;
          float* const to = out + (head * to_stride) + strand.to;
          if (strand.count >= lanes && strand.from_step == 1 && strand.to_step == 1) {
            for_spans({0, strand.count}, [&](Span at) { Row{to}.set(at, Row{to}[at] + Row{in}.from(from - in)[at]); });
            continue;
          }
          for (Index i = 0; i < strand.count; ++i) to[i * strand.to_step] += from[i * strand.from_step];
        }
      }
      copy_row({out}, row_of(args.out, row), {0, args.out.columns});
    }
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
