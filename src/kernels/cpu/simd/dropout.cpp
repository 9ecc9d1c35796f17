#include "kernels/ops/dropout.hpp"
#include "kernels/cpu/simd/simd.hpp"
#include "kernels/ops/add.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

template <>
void run(Workers& workers, const DropoutArgs& args) {
  const DropoutMask& mask = args.mask;
  if (mask.probability == 0) {
    run(workers, CombineArgs{.out = args.out, .a = args.in, .b = args.residual});
    return;
  }
  for_rows(workers, args.in, [&](Index token, Range columns) {
    const std::uint64_t key = mask.key_of_token(token, args.sequence_length);
    const Words key_low = all_words(static_cast<std::uint32_t>(key));
    const Words key_high = all_words(static_cast<std::uint32_t>(key >> 32U));
    const std::uint32_t threshold = dropout_threshold(mask.probability);
    const Vec boost = all(1 / (1 - mask.probability));
    const Row in = row_of(args.in, token);
    const Row residual = row_of(args.residual, token);
    const Row out = row_of(args.out, token);
    for_spans(columns, [&](Span at) {
      const Words column = hn::Iota(words, static_cast<std::uint32_t>(at.first));
      const Vec kept = hn::IfThenZeroElse(dropped(key_low, key_high, column, threshold), in[at] * boost);
      out.set(at, residual ? kept + residual[at] : kept);
    });
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
