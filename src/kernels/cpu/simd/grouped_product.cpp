#include "kernels/ops/grouped_product.hpp"
#include "kernels/cpu/simd/product.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

template <>
void run(Workers& workers, const GroupedProductArgs& args) {
  const Assignments& all = args.assignments;
  const int parts = workers.parts_for(all.rows() + all.experts, args.a.columns * args.out.columns / 16);
  const auto has_work = [&](Range rows) { return !rows.empty() || (args.transpose_a && !args.accumulate); };
  // Threads share an expert that is a large part of all the work, and take the others whole, which saves packing.
  const auto is_shared = [&](Range rows) { return 2 * rows.size() * parts > all.rows(); };
  for (int expert = 0; expert < all.experts; ++expert) {
    if (is_shared(all.rows_of(expert))) run(workers, args.of(expert, all.rows_of(expert)));
  }
  Index left = 0;
  for (int expert = 0; expert < all.experts; ++expert)
    left += is_shared(all.rows_of(expert)) ? 0 : all.rows_of(expert).size() + 1;
  workers.run(parts, [&](int part) {
    Index before = 0;
    for (int expert = 0; expert < all.experts; ++expert) {
      const Range rows = all.rows_of(expert);
      if (is_shared(rows)) continue;
      if (has_work(rows) && (before + (rows.size() / 2)) * parts / left == part) {
        int following = std::min(expert + 1, all.experts - 1);
        while (following + 1 < all.experts && all.rows_of(following).empty()) ++following;
        const MatmulArgs next = args.of(following, rows);
        multiply_alone(workers, part, args.of(expert, rows), args.transpose_a ? next.out : next.b);
      }
      before += rows.size() + 1;
    }
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
