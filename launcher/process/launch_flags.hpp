#pragma once

// torchrun's flags, and the variables that stand for them.

#include <optional>
#include <string>
#include <vector>

#include "launcher/command.hpp"

namespace zt {

std::vector<Flag> launch_flags();

/// `arguments`, and for each launch flag that they lack, its variable: PET_NNODES for --nnodes. It adds "NAME=VALUE" to
/// `used` for each.
Arguments with_variables(Arguments arguments, std::vector<std::string>& used);

/// A notice for each flag, or part of one, that is taken and does nothing.
std::vector<std::string> idle_flag_notices(const Arguments& arguments);

/// How long --rdzv-conf lets the nodes wait for each other.
std::optional<double> meeting_seconds(const Arguments& arguments);

}  // namespace zt
