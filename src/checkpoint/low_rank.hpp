#pragma once

// LoRA's factors in a checkpoint: merged into their weights, or laid out for PEFT.

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/export.hpp"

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

/// Of a weight that has factors, or of one of its experts.
std::optional<LowRank> low_rank_update(const Checkpoint& checkpoint, const SavedTensor& weight, std::int64_t expert,
                                       const ExportOptions& options);

/// A factor of all experts, [experts, rank, width], as PEFT's second one: [width, rank x experts].
std::vector<float> as_second_factor(const Checkpoint& checkpoint, const SavedTensor& factor);

}  // namespace zt
