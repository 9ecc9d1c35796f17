#pragma once

#include <span>

#include "plan/predict.hpp"

namespace zt {

/// Counts what each of a stage's ranks sends in a training step, as if each part went straight to each peer.
void add_traffic(const StagePlan& stage, const Mesh& mesh, const ModelProfile& model, int ranks_per_node,
                 std::span<RankPrediction> ranks);

}  // namespace zt
