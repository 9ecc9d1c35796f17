#include "kernels/ops/add_squares.hpp"
#include "kernels/cpu/simd/sums.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

template <>
void run(Workers& workers, const AddSquaresArgs& args) {
  const Elements values = args.values;
  constexpr Index block = 64 * lanes;
  *args.total += sum_of_shares(workers, ceil_div(values.count, block), block, [&](Range blocks, int /*part*/) {
    const Row row = row_of(values);
    double total = 0;
    for (Index first = blocks.begin * block; first < blocks.end * block; first += block) {
      total += sum_over({first, std::min(values.count, first + block)}, [&](Span at, Vec sum) {
        const Vec x = row[at];
        return hn::MulAdd(x, x, sum);
      });
    }
    return total;
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
