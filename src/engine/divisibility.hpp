#pragma once

#include "config/config.hpp"
#include "graph/model.hpp"

namespace zt {

/// Refuses, with an InputError that names values that work, a [parallel] that cannot share out this model or its rows.
void check_divisibility(const Config& config, const Model& model);

}  // namespace zt
