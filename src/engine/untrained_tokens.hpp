#pragma once

#include <optional>
#include <string>

#include "engine/job.hpp"

namespace zt {

/// A notice if the data needs tokens that the starting model seems never to have learnt, and that the job keeps frozen.
std::optional<std::string> untrained_tokens_notice(const Job& job);

}  // namespace zt
