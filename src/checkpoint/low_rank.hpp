#pragma once

// LoRA's factors, merged into their weights.

#include <span>
#include <string>
#include <vector>

#include "checkpoint/tensor_source.hpp"
#include "config/config.hpp"

namespace zt {

inline constexpr std::string_view down_suffix = ".lora_A.weight";
inline constexpr std::string_view up_suffix = ".lora_B.weight";

/// What LoRA adds to a matrix: scale * left [rows, rank] x right [rank, columns].
struct LowRank {
  std::vector<float> left;
  std::vector<float> right;
  std::int64_t rank = 0;
  std::int64_t columns = 0;
  float scale = 1;

  /// `values` holds whole rows, from `first_row` on.
  void add_to(std::int64_t first_row, std::span<float> values) const;
};

/// The names and shapes that a weight's factors have, if it has any.
struct Factors {
  /// The flags are those of FileNames.
  Factors(const std::string& weight, const Shape& shape, std::int64_t rank, bool transposed, bool experts_transposed);

  [[nodiscard]] bool any_in(const TensorSource& source) const;
  [[nodiscard]] bool fit(const TensorSource& source) const;
  /// For the weight, or for one of its experts.
  [[nodiscard]] LowRank read(const TensorSource& source, std::int64_t expert, const LoraConfig& lora) const;

  std::string down, up;
  Shape down_shape, up_shape;
  bool is_transposed = false;
};

/// One of a tensor's matrices, which are its last two dimensions.
std::vector<float> read_matrix(const TensorSource& source, const std::string& name, std::int64_t index, bool transpose);

}  // namespace zt
