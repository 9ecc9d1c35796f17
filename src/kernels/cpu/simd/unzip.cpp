#include "kernels/ops/unzip.hpp"
#include "kernels/cpu/simd/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

template <>
void run(Workers& workers, const UnzipArgs& args) {
  workers.split(args.whole.rows, args.whole.columns, [&](Range rows, int /*part*/) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index run = 0; run * args.width < args.whole.columns; ++run) {
        const Row in_whole = row_of(args.whole, row).from(run * args.width);
        const Row in_half = row_of(run % 2 == 0 ? args.first : args.second, row).from(run / 2 * args.width);
        copy_row(args.inverse ? in_half : in_whole, args.inverse ? in_whole : in_half, {0, args.width});
      }
    }
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
