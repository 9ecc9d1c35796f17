#pragma once

// Our memory as ATen's tensors, and what the ops' plain definitions share.

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "comm/scalar_type.hpp"
#include "engine/device.hpp"
#include "kernels/kernels.hpp"

namespace zt::aten {

/// A [rows, columns] view of memory that someone else owns; undefined for a matrix that is left out.
at::Tensor view_of(const Matrix& matrix, DeviceAddress device);
/// A one-dimensional view. Dropout's row keys are viewed as at::kLong.
at::Tensor view_of(const void* data, at::ScalarType type, std::int64_t count, DeviceAddress device);

/// Says which mask to draw; see support/random.hpp.
struct Mask {
  float probability = 0;
  std::uint32_t site = 0;
  at::Tensor row_keys;  ///< int64 [rows]; needed only if the probability is not 0.
};

bool is_narrow(const at::Tensor& x);
/// In fp32, if it has 16 bits.
at::Tensor widened(const at::Tensor& x);
/// Dropout over the last dimension, with the mask that the kernels draw.
at::Tensor dropout(const at::Tensor& x, const Mask& mask);

}  // namespace zt::aten
