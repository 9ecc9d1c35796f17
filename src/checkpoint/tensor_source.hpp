#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "support/dtype.hpp"

namespace zt {

/// Names what is kept for each element of a tensor: its weights, or one of the optimizer's tensors.
using StateKind = std::string_view;
inline constexpr StateKind weights_kind = "weights";

using Shape = std::vector<std::int64_t>;

/// Stored tensors, by their Hugging Face names. Reading takes a few MiB of memory, whatever the range.
class TensorSource {
 public:
  TensorSource() = default;
  TensorSource(const TensorSource&) = default;
  TensorSource(TensorSource&&) = default;
  TensorSource& operator=(const TensorSource&) = default;
  TensorSource& operator=(TensorSource&&) = default;
  virtual ~TensorSource() = default;

  /// False for what starts from its initializer or from zero: a model folder's adapters and moments, for example.
  [[nodiscard]] virtual bool holds(const std::string& name, StateKind kind) const = 0;
  /// Empty if it has no such tensor.
  [[nodiscard]] virtual Shape shape_of(const std::string& name) const = 0;
  /// Fills host memory with a range of the flattened tensor, converted to `into.dtype`.
  virtual void read(const std::string& name, StateKind kind, Range elements, Elements into) const = 0;
};

}  // namespace zt
