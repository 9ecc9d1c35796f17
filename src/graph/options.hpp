#pragma once

#include <cstdint>
#include <optional>

#include "graph/gpu_attention.hpp"
#include "support/axes.hpp"
#include "support/dtype.hpp"

namespace zt {

/// What the forward pass keeps for the backward pass, which computes the rest again.
enum class Recomputation : std::uint8_t {
  none,       ///< All that it needs.
  selective,  ///< The results of products and of attention.
  full,       ///< The unit's input.
};

struct CompileOptions {
  std::int64_t rows = 1;  ///< Of a micro-batch.
  std::int64_t sequence_length = 1;
  DType dtype = DType::f32;
  DType gradient_dtype = DType::f32;  ///< Of ParameterMemory::gradient.
  bool eager = false;                 ///< Under autograd: nothing is fused or split, and `selective` means `full`.
  Recomputation recomputation = Recomputation::none;
  bool split_backward = false;
  std::optional<GpuTarget> gpu;        ///< Nothing for a CPU.
  int examples_per_row = 1;            ///< The most that the data packs into one.
  std::int64_t loss_chunk_tokens = 0;  ///< How many tokens' logits exist at once; 0 chooses for the device.
  RowRanks ranks;
  bool fp8_products = false;
  bool nf4_base = false;

  [[nodiscard]] std::int64_t tokens() const { return rows * sequence_length; }
  /// One rank's share of them.
  [[nodiscard]] std::int64_t own_tokens() const { return tokens() / ranks.size(); }
};

}  // namespace zt
