#pragma once

// What `zerotrain doctor` finds out about a machine.

#include <string>
#include <vector>

#include "comm/rendezvous/session.hpp"
#include "engine/cuda/cuda_device.hpp"

namespace zt {

std::string report_line(std::string_view topic, std::string_view text);

/// The versions, the processor and the GPUs, a line each.
std::string describe_machine(const CudaSurvey& survey);

struct Examination {
  std::string report;  ///< Lines for all ranks.
  bool sound = true;
};

/// Checks each rank's kernels, its graphs if it has a GPU, and every kind of transfer between the ranks. All ranks
/// call it together, and get the same result.
Examination examine(Session& session, bool cuda);

}  // namespace zt
