#include "kernels/cpu/simd/simd.hpp"

#include "kernels/ops/all.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

Vec load_tail(Row row, Span span) {
  if (row.dtype == DType::f32) {
    return hn::LoadN(floats, static_cast<float*>(row.data) + span.first, static_cast<std::size_t>(span.count));
  }
  std::uint16_t whole[lanes] = {};
  std::copy_n(static_cast<std::uint16_t*>(row.data) + span.first, span.count, whole);
  return Row{whole, row.dtype}[Span{}];
}

void store_tail(Row row, Span span, Vec values) {
  if (row.dtype == DType::f32) {
    hn::StoreN(values, floats, static_cast<float*>(row.data) + span.first, static_cast<std::size_t>(span.count));
    return;
  }
  std::uint16_t whole[lanes];
  Row{whole, row.dtype}.set(Span{}, values);
  std::copy_n(whole, span.count, static_cast<std::uint16_t*>(row.data) + span.first);
}

void copy(const Matrix& from, const Matrix& into) {
  for (Index row = 0; row < from.rows; ++row) copy_row(row_of(from, row), row_of(into, row), {0, from.columns});
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();

namespace zt::ZT_SIMD {

void dispatch(Workers& workers, const KernelCall& call) {
  std::visit([&](const auto& args) { run(workers, args); }, call);
}

}  // namespace zt::ZT_SIMD
