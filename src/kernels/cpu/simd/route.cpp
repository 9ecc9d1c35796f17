#include "kernels/ops/route.hpp"
#include "kernels/cpu/simd/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {
namespace {

void for_each_token(Workers& workers, const auto& args) {
  workers.split(args.scores.rows, 16 * args.scores.columns, [&](Range tokens, int /*part*/) {
    for (Index token = tokens.begin; token < tokens.end; ++token) args(OneLane{}, token);
  });
}

}  // namespace

template <>
void run(Workers& workers, const RouteArgs& args) {
  for_each_token(workers, args);
}

template <>
void run(Workers& workers, const RouteBackwardArgs& args) {
  for_each_token(workers, args);
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
