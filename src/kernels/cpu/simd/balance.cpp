#include "kernels/ops/balance.hpp"
#include "kernels/cpu/simd/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

template <>
void run(Workers& /*workers*/, const BalanceArgs& args) {
  for (Index row = args.rows().begin; row < args.rows().end; ++row) {
    const Row counts = row_of(args.counts, row - args.rows().begin);
    for_spans({0, args.scores.columns}, [&](Span at) {
      Vec count = all(0);
      for (Index token = 0; token < args.real_tokens[row]; ++token)
        count += hn::IfThenZeroElse(row_of(args.routing, (row * args.sequence_length) + token)[at] == all(0), all(1));
      counts.set(at, count);
    });
  }
  for (Index token = 0; token < args.scores.rows; ++token) {
    const BalanceArgs::Shares shares = args.balance_token(OneLane{}, token);
    if (args.sums == nullptr) continue;
    args.sums[0] += shares.loss;
    args.sums[1] += shares.load;
  }
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
