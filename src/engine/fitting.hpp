#pragma once

// Puts a job before the search for layouts.

#include <string>

#include "engine/job.hpp"
#include "report/layouts/search.hpp"

namespace zt {

/// What --hardware gave. Otherwise this machine's GPU if it is built in, or else an H100, or a nominal CPU.
Hardware hardware_for(const Job& job);

/// What --hardware gave, or else the built-in description of this machine's GPU.
std::optional<Hardware> known_hardware(const Job& job);

/// The limits of the job's hardware, where `device_bytes` takes the place of its device's. A CPU that is only assumed
/// has no others.
MemoryLimits limits_for(const Job& job, std::optional<std::int64_t> device_bytes);

/// It refers to the job.
LayoutQuestion question_for(const Job& job, int world_size, const MemoryLimits& limits,
                            const SearchOptions& options = {});

/// The way out of a job that does not fit, for the end of an error message. If no layout does, it searches again for
/// each of the changes that train something else.
std::string fit_advice(const LayoutQuestion& question, const LayoutAnswer& answer);

}  // namespace zt
