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

/// Hears a JSON text's values in order. An object's keys and values come in turn.
class JsonVisitor {
 public:
  JsonVisitor() = default;
  JsonVisitor(const JsonVisitor&) = delete;
  JsonVisitor& operator=(const JsonVisitor&) = delete;
  virtual ~JsonVisitor() = default;

  virtual void null() = 0;
  virtual void flag(bool value) = 0;
  virtual void whole(std::int64_t value) = 0;
  virtual void number(double value) = 0;
  virtual void text(std::string value) = 0;
  virtual void open() = 0;
  virtual void close(bool is_object) = 0;
};

/// As parse_json, for a reader that builds values of its own.
void visit_json(std::string_view text, std::string_view where, std::int64_t most_values, JsonVisitor& visitor);

/// The reverse of parse_json; on one line if `indent` is negative.
std::string format_json(Json json, int indent = -1);

/// The same for a file, which is refused if it is larger than `limit_bytes`.
Json read_json(const std::filesystem::path& path, std::int64_t limit_bytes);

/// `text` in quotes, with JSON's escapes. Bytes that are not UTF-8 become U+FFFD.
std::string json_string(std::string_view text);

}  // namespace zt
