#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "graph/gpu_attention.hpp"
#include "graph/graph.hpp"
#include "graph/model.hpp"
#include "graph/profile.hpp"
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
  bool logits = false;  ///< For sampling: only `evaluate` exists, and the head writes its logits to Region::output.

  [[nodiscard]] std::int64_t tokens() const { return rows * sequence_length; }
};

/// Where a value lies.
struct Place {
  Region region = Region::scratch;
  std::int64_t offset_bytes = 0;
  std::int64_t stride = 0;  ///< Elements from one row to the next.
  bool adds = false;        ///< Of a parameter's gradient: an earlier node has contributed to it.

  bool operator==(const Place&) const = default;
};

struct CompiledUnit {
  Table<ValueId, ValueInfo> values;
  PerPhase<std::vector<Node>> nodes;
  Table<ValueId, Place> places;
  /// A phase's nodes run on this many tokens at a time. Only the head takes fewer than all, and then
  /// Region::scratch holds one chunk.
  std::int64_t chunk_tokens = 0;
};

struct CompiledModel {
  CompileOptions options;
  ModelProfile profile;
  Rotation rotation;
  Table<UnitId, Graph> graphs;        ///< If eager: the units as the model wrote them.
  Table<UnitId, CompiledUnit> units;  ///< Otherwise.
};

/// What a node of attention, or of its gradient, asks of a GPU; nothing for any other node.
std::optional<AttentionProblem> attention_problem(const Node& node, const Table<ValueId, ValueInfo>& values,
                                                  const CompileOptions& options);

/// Fusion renumbers the parameters: from here on only `profile.parameters` counts.
CompiledModel compile(const Model& model, const CompileOptions& options);

}  // namespace zt
