#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace zt {

/// Include <nlohmann/json.hpp> only in the source files that look inside one: it is slow to compile.
using Json = nlohmann::json;

inline constexpr int json_nesting_limit = 64;
/// A parsed value takes some 100 bytes, however short its text. The largest tokenizers have half as many.
inline constexpr std::int64_t json_values_limit = 4'000'000;

/// Parses JSON from outside as Python does, which includes NaN and Infinity. Bad syntax, too deep a nesting or too
/// many values are an InputError that starts with `where`.
Json parse_json(std::string_view text, std::string_view where, std::int64_t most_values = json_values_limit);

/// The reverse; on one line if `indent` is negative.
std::string format_json(Json json, int indent = -1);

/// The same for a file, which is refused if it is larger than `limit_bytes`.
Json read_json(const std::filesystem::path& path, std::int64_t limit_bytes);

/// `text` in quotes, with JSON's escapes. Bytes that are not UTF-8 become U+FFFD.
std::string json_string(std::string_view text);

}  // namespace zt
