#pragma once

// Whether the disks of output_dir and offload.folder have room for what a job will write.

#include <optional>
#include <string>

#include "engine/job.hpp"

namespace zt {

struct DiskShortage {
  bool certain = false;  ///< Otherwise it depends on how long the job lasts.
  std::string text;      ///< With the way out.
};

/// Nothing if there is room, or if the file system does not say.
std::optional<DiskShortage> disk_shortage(const Job& job, bool fresh);

}  // namespace zt
