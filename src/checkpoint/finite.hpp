#pragma once

#include <string_view>

#include "support/dtype.hpp"

namespace zt {

inline constexpr std::string_view advice_on_divergence =
    "lower optimizer.lr or lengthen lr_schedule.warmup_steps, and check the starting weights";

/// Whether each of these numbers on the host is finite, and would still be once rounded to `dtype`. No other number
/// is loaded, saved or exported.
bool all_finite(const void* data, DType stored, std::int64_t count, DType dtype);

inline bool all_finite(Elements values) { return all_finite(values.data, values.dtype, values.count, values.dtype); }

}  // namespace zt
