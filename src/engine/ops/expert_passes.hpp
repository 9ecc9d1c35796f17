#pragma once

#include "engine/ops/calls.hpp"

namespace zt {

/// The kernels of the two ops, pass by pass. Which passes have any rows is known only on the device, so all are queued.
void run_experts(const op::Experts& op, const PlacedNode& node);
void run_experts_backward(const op::ExpertsBackward& op, const PlacedNode& node);

}  // namespace zt
