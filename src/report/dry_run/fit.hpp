#pragma once

// The search for settings under which a job needs less memory and trains the same model.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "config/config.hpp"

namespace zt {

/// The memory that a variant of the job needs. It throws an InputError for one that cannot be planned.
using MemoryNeed = std::function<std::int64_t(const Config&)>;

struct Fit {
  Config config;
  std::vector<std::string> sets;  ///< What --set needs to get there: "zero.stage=3".
  std::int64_t bytes = 0;
};

struct FitSearch {
  std::optional<Fit> cheapest;
  std::int64_t least_bytes = 0;  ///< If none fits: no variant needs less than this.
};

/// Finds the ZeRO stage, checkpointing mode, micro size and pipeline that fit `budget_bytes` at the least cost in
/// speed, with the same ranks and global batch.
FitSearch find_fit(const Config& config, std::int64_t budget_bytes, const MemoryNeed& need);

/// The way out of a job that does not fit, for the end of an error message.
std::string fit_advice(const Config& config, bool has_experts, const FitSearch& search);

}  // namespace zt
