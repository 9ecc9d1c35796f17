#pragma once

// What the search has found, as text.

#include <span>
#include <string>

#include "config/datum.hpp"
#include "report/layouts/search.hpp"

namespace zt {

/// "--set zero.stage=3 --set batch.micro_size=1", as a shell takes it.
std::string set_flags(std::span<const std::string> sets);

/// What `zerotrain plan` prints for a run of so many steps.
std::string layouts_text(const LayoutQuestion& question, const LayoutAnswer& answer, std::int64_t steps);
std::string layouts_json(const LayoutQuestion& question, const LayoutAnswer& answer, std::int64_t steps);

/// Adds the fields that a layout shares with a dry-run.
void put_time(Datum& json, const StepTime& time, std::int64_t steps);

}  // namespace zt
