#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "graph/model.hpp"
#include "graph/options.hpp"
#include "graph/profile.hpp"

namespace zt {

/// Where a value lies.
struct Place {
  Region region = Region::scratch;
  std::int64_t offset_bytes = 0;
  std::int64_t stride = 0;  ///< Elements from one row to the next.
  bool adds = false;        ///< Of a parameter's gradient: an earlier node has contributed to it.

  bool operator==(const Place&) const = default;
};

struct CompiledUnit {
  Values values;
  PerPhase<std::vector<Node>> nodes;
  Table<ValueId, Place> places;
  std::map<ValueId, Region> boundary;  ///< The values that come from other units or go to them.
  /// A phase's nodes run on this many of a rank's own tokens at a time. Only the head takes fewer than all, and then
  /// Region::scratch holds one chunk.
  std::int64_t chunk_tokens = 0;

  /// A phase's nodes, each with a chunk, in the order in which they run.
  void for_each_call(Phase phase, Range tokens, const std::function<void(const Node&, Range)>& call) const;
};

struct CompiledModel {
  CompileOptions options;
  ModelProfile profile;
  Table<RotationId, Rotation> rotations;
  Table<UnitId, Graph> graphs;        ///< If eager: the units as the model wrote them.
  Table<UnitId, CompiledUnit> units;  ///< Otherwise.
};

/// Fusion renumbers the parameters: from here on only `profile.parameters` counts.
CompiledModel compile(const Model& model, const CompileOptions& options);

}  // namespace zt
