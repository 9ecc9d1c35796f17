#pragma once

// A trial's operands as ATen's tensors, on the host and in fp64.

#include <array>
#include <vector>

#include "engine/aten.hpp"
#include "engine/doctor/kernel_trial.hpp"
#include "support/random.hpp"

namespace zt {

using at::Tensor;

/// A host copy of what was placed; undefined for an operand left out.
inline Tensor host(const Operand& operand) {
  if (!operand) return {};
  return aten::view_of(operand.values.data(), at::kDouble, std::ssize(operand.values), {})
      .view({operand.rows, operand.columns})
      .clone();
}
inline Tensor host_vector(const Operand& operand) { return operand ? host(operand).flatten() : Tensor(); }
inline Tensor host(const std::vector<std::int32_t>& list) {
  return aten::view_of(list.data(), at::kInt, std::ssize(list), {});
}
inline Tensor leaf(const Tensor& tensor) { return tensor.requires_grad_(); }

inline std::vector<double> values_of(const Tensor& tensor) {
  const Tensor dense = tensor.detach().to(at::kDouble).contiguous();
  return {dense.const_data_ptr<double>(), dense.const_data_ptr<double>() + dense.numel()};
}

inline void compare(Trial& trial, std::string_view name, const Operand& operand, const Tensor& expected,
                    double slack = 1) {
  if (operand) trial.compare(name, operand, values_of(expected), slack);
}

/// For an operand from Trial::output, which the kernel adds to unless it was NaN.
inline void compare_sum(Trial& trial, std::string_view name, const Operand& operand, const Tensor& term) {
  if (operand) compare(trial, name, operand, host(operand).nan_to_num(0).add(term));
}

/// Room for a kernel's `maximum`, which must match that of what the kernel stores.
struct MaximumTrial {
  Operand operand;

  explicit MaximumTrial(Trial& trial) : operand(trial.random(1, 1, DType::f32, 1e6F)) {}
  [[nodiscard]] float* address() const { return static_cast<float*>(operand.data); }
  void compare_with(Trial& trial, const Tensor& stored) const {
    // The operand is fp32, and the values need not be.
    compare(trial, "maximum", operand, stored.abs().max(), trial.dtype() == DType::f32 ? 1 : 0x1p9);
  }
};

/// The positions of examples of these lengths, one after another.
inline std::vector<std::int32_t> packed_positions(const std::vector<std::int32_t>& lengths) {
  std::vector<std::int32_t> positions;
  for (const std::int32_t length : lengths) {
    for (std::int32_t position = 0; position < length; ++position) positions.push_back(position);
  }
  return positions;
}

/// One mask, for a kernel and for its definition.
struct Masks {
  DropoutMask fused;
  aten::Mask plain;
};

inline Masks masks_for(Trial& trial, float probability, std::int64_t rows) {
  constexpr std::uint32_t site = 5;
  std::vector<std::uint64_t> keys(rows);
  for (std::int64_t row = 0; row < rows; ++row) keys[row] = row_key(1, 2, row);
  return {{probability, site, trial.on_device(keys)},
          {probability, site, aten::view_of(keys.data(), at::kLong, rows, {}).clone()}};
}

// Each check runs once for each Spacing, and `variant` counts those runs. The ragged one has the odd sizes.

template <class T>
T pick(int variant, const T& dense, const T& strided, const T& ragged) {
  return std::array{dense, strided, ragged}[variant];
}

}  // namespace zt
