#include "kernels/ops/zero.hpp"
#include "kernels/cpu/simd/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

template <>
void run(Workers& workers, const ZeroArgs& args) {
  workers.split(args.values.count, 1, [&](Range range, int /*part*/) {
    const Elements share = args.values.slice(range);
    if (share.count > 0) std::memset(share.data, 0, static_cast<std::size_t>(share.bytes()));
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
