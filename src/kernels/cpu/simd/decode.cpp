#include "kernels/ops/decode.hpp"
#include "kernels/cpu/simd/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

template <>
void run(Workers& workers, const DecodeArgs& args) {
  constexpr Index piece = 2048;
  workers.split(ceil_div(args.out.count, piece), piece, [&](Range pieces, int part) {
    float* const values = workers.scratch(part, piece);
    for (Index first = pieces.begin * piece; first < pieces.end * piece; first += piece) {
      const Index count = std::min(piece, args.out.count - first);
      decode_nf4(args.blocks + nf4_bytes(first, args.block), args.block, {values, static_cast<std::size_t>(count)});
      copy_row({values}, row_of(args.out).from(first), {0, count});
    }
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
