#include "kernels/ops/fp8_product.hpp"
#include "kernels/cpu/simd/product.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

namespace {

/// Puts an operand's scaled and rounded values in `room`, and moves that on.
Matrix rounded(Workers& workers, const Matrix& from, Fp8Format format, float scale, std::byte*& room) {
  const Matrix into{room, DType::bf16, from.rows, from.columns, from.columns};
  room += fp8_operand_bytes(from.rows, from.columns, false);
  for_rows(workers, from, [&](Index row, Range columns) {
    const Row in = row_of(from, row);
    const Row out = row_of(into, row);
    for_spans(columns, [&](Span at) {
      // As Fp8Format::encode does.
      const Vec value = in[at] * all(scale);
      const Vec magnitude = hn::Min(hn::Abs(value), all(format.largest));
      const Words power = hn::BitCast(words, hn::Max(magnitude, all(format.smallest_normal))) & all_words(0x7f800000U);
      const Vec rounder = hn::BitCast(floats, power + all_words((23 - format.mantissa_bits) << 23U));
      out.set(at, hn::CopySignToAbs((magnitude + rounder) - rounder, value));
    });
  });
  return into;
}

}  // namespace

template <>
void run(Workers& workers, const Fp8ProductArgs& args) {
  MatmulArgs product = args.product;
  std::byte* room = args.room;
  for (const bool is_a : {true, false}) {
    const Fp8Format format = fp8_format(args.kind == (is_a ? Fp8::a_is_gradient : Fp8::b_is_gradient));
    const float scale = format.scale_for(is_a ? *args.a_maximum : *args.b_maximum);
    Matrix& operand = is_a ? product.a : product.b;
    operand = rounded(workers, operand, format, scale, room);
    product.alpha /= scale;
  }
  run(workers, product);
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
