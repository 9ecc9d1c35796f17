#include "kernels/ops/preference.hpp"

#include "kernels/cpu/simd/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

template <>
void run(Workers& /*workers*/, const PreferenceArgs& args) {
  for (Index index = 0; index < args.count; ++index) {
    const Pair pair = args.pairs[index];
    if (pair.begin == pair.end) continue;
    double margin = 0;
    for (Index token = pair.begin; token < pair.end; ++token)
      margin += PreferenceArgs::sign_at(pair, token) * args.per_token[token];
    const float slope = args.settle(pair, static_cast<float>(margin), true);
    for (Index token = pair.begin; token < pair.end; ++token)
      args.per_token[token] = PreferenceArgs::sign_at(pair, token) * slope;
  }
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
