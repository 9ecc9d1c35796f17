#include "engine/aten.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/from_blob.h>

#include <limits>

#include "support/random.hpp"

namespace zt::aten {
namespace {

/// x ^ (x >> by) as unsigned integers would have it; ATen has only signed ones.
at::Tensor xor_shifted(const at::Tensor& x, std::int64_t by) {
  const std::int64_t kept_bits = (x.element_size() * 8) - by;
  return x.bitwise_xor(x.bitwise_right_shift(by).bitwise_and((std::int64_t{1} << kept_bits) - 1));
}

at::Tensor times(const at::Tensor& x, std::uint64_t factor) {
  return x.mul(x.scalar_type() == at::kInt ? static_cast<std::int32_t>(factor) : static_cast<std::int64_t>(factor));
}

/// zt::mix, on int64 tensors.
at::Tensor mix_all(const at::Tensor& keys, const at::Tensor& counters) {
  at::Tensor bits = keys.add(times(counters.add(1), 0x9e3779b97f4a7c15ULL));
  bits = times(xor_shifted(bits, 30), 0xbf58476d1ce4e5b9ULL);
  bits = times(xor_shifted(bits, 27), 0x94d049bb133111ebULL);
  return xor_shifted(bits, 31);
}

/// [rows, lines, columns]: true where dropout_bits fall below the threshold.
at::Tensor dropped_elements(const Mask& mask, std::int64_t lines, std::int64_t columns) {
  const at::TensorOptions options = mask.row_keys.options();
  const at::Tensor site_keys = mix_all(mask.row_keys, mask.row_keys.new_full({1}, std::int64_t{mask.site}));
  const at::Tensor keys = mix_all(site_keys.view({-1, 1, 1}), at::arange(lines, options).view({1, -1, 1}));
  at::Tensor bits = keys.to(at::kInt).add(times(at::arange(columns, options.dtype(at::kInt)), 0x9e3779b9U));
  bits = times(xor_shifted(bits, 16), 0x85ebca6bU).bitwise_xor(keys.bitwise_right_shift(32).to(at::kInt));
  bits = xor_shifted(times(xor_shifted(bits, 13), 0xc2b2ae35U), 16);
  // With the top bit flipped on both sides, signed order is unsigned order.
  constexpr std::int32_t top_bit = std::numeric_limits<std::int32_t>::min();
  return bits.bitwise_xor(top_bit).lt(static_cast<std::int32_t>(dropout_threshold(mask.probability) ^ 0x80000000U));
}

at::Tensor view_of(void* data, at::ScalarType type, at::IntArrayRef sizes, at::IntArrayRef strides,
                   DeviceAddress address) {
  const at::Device device =
      address.cuda ? at::Device(at::kCUDA, static_cast<at::DeviceIndex>(address.index)) : at::Device(at::kCPU);
  return at::for_blob(data, sizes)
      .strides(strides)
      .options(at::TensorOptions(device).dtype(type))
      .target_device(device)
      .make_tensor();
}

}  // namespace

at::Tensor view_of(const Matrix& matrix, DeviceAddress device) {
  if (!matrix) return {};
  return view_of(matrix.data, scalar_type(matrix.dtype), {matrix.rows, matrix.columns}, {matrix.stride, 1}, device);
}

at::Tensor view_of(const void* data, at::ScalarType type, std::int64_t count, DeviceAddress device) {
  return view_of(const_cast<void*>(data), type, {count}, {1}, device);
}

bool is_narrow(const at::Tensor& x) { return x.scalar_type() == at::kBFloat16 || x.scalar_type() == at::kHalf; }

at::Tensor widened(const at::Tensor& x) { return x.defined() && is_narrow(x) ? x.to(at::kFloat) : x; }

at::Tensor dropout(const at::Tensor& x, const Mask& mask) {
  if (mask.probability == 0) return x;
  const std::int64_t lines = x.numel() / x.size(-1) / mask.row_keys.numel();
  const at::Tensor dropped = dropped_elements(mask, lines, x.size(-1)).view(x.sizes());
  return x.masked_fill(dropped, 0).mul(1 / (1 - static_cast<double>(mask.probability)));
}

}  // namespace zt::aten
