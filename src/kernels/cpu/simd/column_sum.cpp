#include "kernels/ops/column_sum.hpp"
#include "kernels/cpu/simd/sums.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

template <>
void run(Workers& workers, const ColumnSumArgs& args) {
  const int parts = workers.split(args.in.rows, args.in.columns, [&](Range rows, int part) {
    float* sums = zeroed_scratch(workers, part, round_up(args.in.columns, lanes));
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Row in = row_of(args.in, row);
      for_spans({0, args.in.columns}, [&](Span at) { store(load(sums + at.first) + in[at], sums + at.first); });
    }
  });
  add_up_parts(workers, parts, 0, args.out, args.accumulate);
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
