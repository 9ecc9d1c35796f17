#pragma once

#include <cstdint>

#include "plan/inputs.hpp"
#include "plan/plan.hpp"

namespace zt::planner {

/// Gives the inputs the mesh and the shardings that [zero] and [offload] stand for. Nothing after it reads the ZeRO
/// stage.
void distribute(Inputs& inputs, int world_size);

/// The size of a full bucket of equal slices: reduce_bucket_size, rounded down to slices that are aligned, but
/// never to nothing.
std::int64_t full_bucket_elements(const Inputs& inputs, int granule = 1);

/// Fills in the layout, and the buffers that last for the whole run, of a stage whose units are set.
void shard_stage(const Inputs& inputs, StagePlan& stage);

/// For each of the model's parameters, its group on this stage, if it has one.
Table<ParamId, GroupId> groups_by_parameter(const Inputs& inputs, const Layout& layout);

}  // namespace zt::planner
