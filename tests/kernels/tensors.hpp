#pragma once

// Operands for the kernels, and their comparison with LibTorch's results in float64.

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <cstring>
#include <vector>

#include "kernels/kernels.hpp"
#include "machines.hpp"
#include "support/random.hpp"

namespace zt {

inline constexpr std::array every_dtype{DType::f32, DType::bf16, DType::f16};

inline at::ScalarType scalar_type(DType dtype) {
  if (dtype == DType::f32) return at::kFloat;
  return dtype == DType::bf16 ? at::kBFloat16 : at::kHalf;
}

/// The largest relative error of one rounding from fp32.
inline double rounding_of(DType dtype) {
  if (dtype == DType::f32) return 0;
  return dtype == DType::bf16 ? 0x1p-8 : 0x1p-11;
}

/// Normal values in float64 that `dtype` holds exactly.
inline at::Tensor random_values(std::uint64_t key, DType dtype, std::int64_t rows, std::int64_t columns,
                                float deviation = 1) {
  std::vector<float> values(static_cast<std::size_t>(rows * columns));
  fill_normal(key, 0, deviation, values);
  return at::from_blob(values.data(), {rows, columns}).to(scalar_type(dtype)).to(at::kDouble);
}

inline at::Tensor leaf(const at::Tensor& values) { return values.detach().requires_grad_(); }

inline at::Tensor indices_of(std::vector<std::int32_t> indices) {
  return at::from_blob(indices.data(), {std::ssize(indices)}, at::kInt).to(at::kLong);
}

/// A strided, misaligned copy of a float64 matrix, framed by NaNs that a kernel must neither use nor overwrite.
class Operand {
 public:
  Operand(const at::Tensor& values, DType dtype) : Operand(dtype, values.size(0), values.size(1)) {
    view_.copy_(values.detach());
  }

  /// An output, which holds NaNs too.
  Operand(DType dtype, std::int64_t rows, std::int64_t columns)
      : dtype_(dtype),
        frame_(random_values(0, dtype, 1, 1).new_full({rows + 2, columns + 3}, NAN, scalar_type(dtype))),
        view_(frame_.narrow(0, 1, rows).narrow(1, 2, columns)) {}

  operator Matrix() const {  // NOLINT(google-explicit-constructor): it stands for its matrix in a call.
    return {view_.data_ptr(), dtype_, view_.size(0), view_.size(1), frame_.size(1)};
  }
  [[nodiscard]] Elements elements() const { return {view_.data_ptr(), dtype_, view_.size(1)}; }
  [[nodiscard]] at::Tensor values() const { return view_.to(at::kDouble); }

  /// The worst error as a share of what is allowed: one rounding, and `noise` times the largest expected value.
  [[nodiscard]] double error_against(const at::Tensor& expected, double noise = 1e-6) const {
    const at::Tensor wanted = expected.detach().reshape(view_.sizes()).contiguous();
    const double floor = (noise * wanted.abs().max().item<double>()) + (dtype_ == DType::f16 ? 0x1p-25 : 1e-30);
    const at::Tensor errors = values().sub(wanted).abs().div(wanted.abs().mul(rounding_of(dtype_)).add(floor));
    const bool frame_is_whole = frame_.isnan().count_nonzero().item<std::int64_t>() == frame_.numel() - view_.numel();
    return frame_is_whole ? errors.max().item<double>() : INFINITY;
  }

 private:
  DType dtype_;
  at::Tensor frame_;
  at::Tensor view_;
};

/// Calls check(kernels) on every machine.
template <class Check>
void on_every_machine(DType dtype, const Check& check) {
  for (const Machine& machine : every_machine()) {
    INFO(machine.name << ", " << name_of(dtype));
    check(*machine.kernels);
  }
}

/// [lines, columns] of 1 / (1 - probability) where an element is kept and 0 elsewhere, by the scalar definition.
inline at::Tensor dropout_factors(const DropoutMask& mask, std::int64_t row, std::int64_t lines, std::int64_t columns) {
  std::vector<double> factors;
  for (std::int64_t line = 0; line < lines; ++line) {
    const std::uint64_t key = dropout_line_key(mask.row_keys[row], mask.site, static_cast<std::uint64_t>(line));
    for (std::uint32_t column = 0; column < columns; ++column) {
      const bool kept = dropout_bits(key, column) >= dropout_threshold(mask.probability);
      factors.push_back(kept ? 1 / (1.0 - mask.probability) : 0);
    }
  }
  return at::from_blob(factors.data(), {lines, columns}, at::kDouble).clone();
}

}  // namespace zt
