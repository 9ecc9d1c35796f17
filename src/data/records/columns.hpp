#pragma once

// Advice for records that have none of the shapes.

#include <map>
#include <string>
#include <string_view>

#include "data/jinja/value.hpp"

namespace zt::data {

using Columns = std::map<std::string, std::string>;

inline constexpr std::string_view known_shapes =
    R"(give "text"; "prompt" and "completion"; "messages"; "instruction" and "output"; or "input_ids")";

/// The data.columns that most likely reads such a record; empty if none would. With `chats`, questions are to go
/// through a chat format.
Columns guess_columns(const jinja::Value& object, bool chats);

/// The error for such a record, under the columns that are `given`.
std::string explain_shape(std::string_view where, const jinja::Value& object, const Columns& given, bool chats);

}  // namespace zt::data
