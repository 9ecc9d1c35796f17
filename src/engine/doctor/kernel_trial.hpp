#pragma once

// Puts a kernel's operands on a device, and judges what the kernel makes of them.

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/doctor/kernel_check.hpp"

namespace zt {

/// How matrices lie in memory. Kernels have separate paths for these.
enum class Spacing : std::uint8_t {
  dense,
  strided,  ///< Rows are 16-byte aligned if their length allows, and apart.
  ragged,   ///< Nothing is aligned beyond its element.
};

/// A matrix on the device, among NaNs that a kernel must neither read nor overwrite.
struct Operand : Matrix {
  std::vector<double> values;  ///< As placed, after rounding; dense.
  std::shared_ptr<std::byte> memory;
  std::int64_t margin = 0;  ///< Elements before and after the matrix.

  [[nodiscard]] Elements elements() const { return {data, dtype, columns}; }
};

/// One case of one kernel. It owns the device memory of its lists, and records into `result`.
class Trial {
 public:
  Trial(Device& device, DType dtype, Spacing spacing, KernelResult& result);

  [[nodiscard]] Kernels& kernels() const { return device_.kernels(); }
  [[nodiscard]] DType dtype() const { return dtype_; }

  Operand place(std::vector<double> values, std::int64_t rows, std::int64_t columns, DType dtype, Spacing spacing);
  Operand place(std::vector<double> values, std::int64_t rows, std::int64_t columns, DType dtype) {
    return place(std::move(values), rows, columns, dtype, spacing_);
  }
  /// Normal values.
  Operand random(std::int64_t rows, std::int64_t columns, DType dtype, float deviation = 1);
  Operand random(std::int64_t rows, std::int64_t columns) { return random(rows, columns, dtype_); }
  /// An output: random if the kernel is to add to it, and else NaN.
  Operand output(std::int64_t rows, std::int64_t columns, DType dtype, bool accumulate = false);
  Operand output(std::int64_t rows, std::int64_t columns) { return output(rows, columns, dtype_); }
  /// Whole numbers in [0, limit).
  std::vector<std::int32_t> random_indices(std::int64_t count, std::int64_t limit);

  template <class T>
  T* on_device(const std::vector<T>& list) {
    return static_cast<T*>(upload(std::as_bytes(std::span(list))));
  }

  /// Records how far the operand now is from `expected`. `slack` allows for rounding between a kernel's steps.
  void compare(std::string_view name, const Operand& operand, std::span<const double> expected, double slack = 1);

 private:
  void* upload(std::span<const std::byte> bytes);
  void fail(std::string_view name, const Operand& operand, std::string_view how);

  Device& device_;
  DType dtype_;
  Spacing spacing_;
  KernelResult& result_;
  std::uint64_t draws_ = 0;
  std::vector<std::shared_ptr<std::byte>> lists_;
};

}  // namespace zt
