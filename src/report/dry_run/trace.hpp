#pragma once

// Traces in Chrome's JSON format, which Perfetto opens.

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "config/hardware.hpp"
#include "plan/plan.hpp"

namespace zt {

struct TraceEvent {
  std::string name;      ///< "forward block 3"
  std::string category;  ///< "forward", "reduce", "wait"
  int rank = 0;
  std::string lane;  ///< A row within the rank: "compute", "transfers". Events that overlap get a row each.
  double start_us = 0;
  double duration_us = 0;
};

/// Throws an InputError now, rather than after the work, if `file` cannot be written or holds something other than a
/// trace. Its folder must exist, unless it is `output_dir`.
void check_trace_file(const std::filesystem::path& file, const std::filesystem::path& output_dir);

void write_trace(const std::filesystem::path& file, std::span<const TraceEvent> events);

/// One step, as the simulator times it. A large job shows one replica of each stage.
std::vector<TraceEvent> trace_of_plan(const Plan& plan, const Config& config, const ModelProfile& model,
                                      const Hardware& hardware);

}  // namespace zt
