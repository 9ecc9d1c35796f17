#pragma once

#include <string>
#include <vector>

#include "config/config.hpp"
#include "graph/compile.hpp"

namespace zt {

/// What keeps a job from its device's fastest path, each with the key that mends it, and keys for speed that its
/// device cannot honour.
std::vector<std::string> speed_notices(const Config& config, const CompiledModel& model);

}  // namespace zt
