#pragma once

// What the kernels' arguments are made of.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "support/dtype.hpp"
#include "support/half.hpp"
#include "support/random.hpp"

namespace zt {

/// A row-major view of device memory; a vector has one row. Without data, it is an operand left out.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::f32;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t stride = 0;  ///< Elements from one row to the next.

  ZT_PORTABLE explicit operator bool() const { return data != nullptr; }
  [[nodiscard]] ZT_PORTABLE Matrix block(Range row_range, Range column_range) const {
    const std::int64_t first = (row_range.begin * stride) + column_range.begin;
    return {static_cast<std::byte*>(data) + (first * size_of(dtype)), dtype, row_range.size(), column_range.size(),
            stride};
  }
  /// One element, for kernels that do little with each.
  [[nodiscard]] ZT_PORTABLE float at(std::int64_t row, std::int64_t column) const {
    if (dtype == DType::f32) return floats(row)[column];
    const std::uint16_t bits = static_cast<const std::uint16_t*>(data)[(row * stride) + column];
    return dtype == DType::bf16 ? from_bf16(bits) : from_f16(bits);
  }
  /// A row of an f32 matrix.
  [[nodiscard]] ZT_PORTABLE float* floats(std::int64_t row) const { return static_cast<float*>(data) + (row * stride); }
};

inline Matrix as_row(Elements elements) { return {elements.data, elements.dtype, 1, elements.count, elements.count}; }

/// Says which mask to draw; see support/random.hpp. Kept values are scaled by 1 / (1 - probability).
struct DropoutMask {
  float probability = 0;
  std::uint32_t site = 0;
  const std::uint64_t* row_keys = nullptr;  ///< One for each sequence_length tokens.
  std::int64_t first = 0;  ///< The number of the call's first token or, in attention, of its first head.

  [[nodiscard]] ZT_PORTABLE std::uint64_t key_of_token(std::int64_t token, std::int64_t sequence_length) const {
    return dropout_line_key(row_keys[(first + token) / sequence_length], site,
                            static_cast<std::uint64_t>((first + token) % sequence_length));
  }
};

/// Whether each operand that is given has this shape.
inline bool shaped(std::int64_t rows, std::int64_t columns, std::initializer_list<Matrix> operands) {
  return std::ranges::all_of(operands, [&](const Matrix& operand) {
    return !operand || (operand.rows == rows && operand.columns == columns);
  });
}

inline bool shaped_like(const Matrix& model, std::initializer_list<Matrix> operands) {
  return shaped(model.rows, model.columns, operands);
}

inline bool are_f32(std::initializer_list<Matrix> operands) {
  return std::ranges::all_of(operands, [](const Matrix& operand) { return operand.dtype == DType::f32; });
}

inline bool within(const std::int32_t* indices, std::int64_t count, Range allowed) {
  return std::all_of(indices, indices + count,
                     [&](std::int32_t index) { return index >= allowed.begin && index < allowed.end; });
}

inline bool is_multiple(std::int64_t value, std::int64_t of) { return of > 0 && value % of == 0; }

inline const void* address_of(const Matrix& matrix) { return matrix.data; }
inline const void* address_of(const Elements& elements) { return elements.data; }
inline const void* address_of(const void* address) { return address; }
auto addresses_of(const auto&... operands) { return std::array{address_of(operands)...}; }

}  // namespace zt
