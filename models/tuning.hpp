#pragma once

#include <string_view>

#include "config/config.hpp"
#include "graph/model.hpp"
#include "support/error.hpp"

namespace zt {

/// Applies [lora], model.freeze and [dpo]. `usual_target`, unless it is empty, stands in for LoRA's default targets.
void choose_what_trains(const Config& config, std::string_view usual_target, Model& model, Problems& problems);

}  // namespace zt
