#pragma once

#include <vector>

#include "config/config.hpp"
#include "graph/profile.hpp"
#include "plan/layout.hpp"
#include "plan/partition.hpp"

namespace zt::planner {

/// What every part of the planner reads.
struct Inputs {
  const Config& config;
  const ModelProfile& model;
  Mesh mesh;
  Table<ParamId, Sharding> shardings;
  std::vector<Chunk> chunks;
  Table<ParamId, int> users;  ///< How many units use each parameter.

  [[nodiscard]] int micro_batches() const { return static_cast<int>(config.batch.accumulation_steps); }
  /// A multiple of the number of owners that any bucket has.
  [[nodiscard]] int most_owners() const { return mesh.size(data_axes | Axes{Axis::context}); }
  [[nodiscard]] DType gradient_dtype() const { return config.precision.main_grad ? DType::f32 : model.dtype; }
  [[nodiscard]] bool is_tied(ParamId parameter) const { return users[parameter] > 1; }
  [[nodiscard]] const PhaseProfile& profile(UnitId unit, Phase phase) const { return model.units[unit].phases[phase]; }
};

}  // namespace zt::planner
