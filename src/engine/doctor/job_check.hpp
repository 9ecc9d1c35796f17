#pragma once

#include "engine/doctor/examination.hpp"
#include "engine/job.hpp"

namespace zt {

/// Trains the job, shrunken, on its own ranks and devices, and holds each step's loss and gradient norm, and each
/// rank's update of each tensor, against one plain CPU process. All ranks call it together, and get the same result.
Examination examine_job(const Job& real, Session& session);

}  // namespace zt
