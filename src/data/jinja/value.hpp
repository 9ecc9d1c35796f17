#pragma once

// Values as Python has them, for records and for the templates that write them. Text remembers which of its bytes came
// from a record, so that a message cannot pass for a template's own markers, and what a template drops can be told.

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "data/tokenizer/pattern.hpp"
#include "support/error.hpp"

namespace zt::data::jinja {

inline constexpr int nesting_limit = 64;

/// Bytes of a text that came from a record. `source` is the caller's number for the field that they came from.
struct Quote : Stretch {
  std::size_t source = 0;
};

struct Text {
  std::string bytes;
  std::vector<Quote> quotes;       ///< In order.
  std::vector<Stretch> generated;  ///< What {% generation %} blocks wrote.

  [[nodiscard]] Text part(Stretch stretch) const;
  /// With each run of quoted bytes, and of others, changed by itself.
  [[nodiscard]] Text rewritten(const std::function<std::string(std::string_view)>& change) const;
  void append(const Text& other);
  void append(std::string_view own);
};

struct Field;
using Fields = std::vector<Field>;  ///< In the order in which they were put.

struct Value {
  enum class Kind : std::uint8_t { undefined, none, boolean, integer, real, text, list, dict, space, loop, function };
  /// Python's types that differ from a string or a list in a detail.
  enum class Flavour : std::uint8_t { plain, markup, tuple, generator };

  Kind kind = Kind::undefined;
  Flavour flavour = Flavour::plain;
  std::int32_t depth = 0;   ///< How deep lists and dicts nest in it.
  std::int64_t number = 0;  ///< Also a loop's round, or a macro's number.
  double real = 0;          ///< Of every kind of number.
  std::int64_t weight = 0;  ///< The values within it, at any depth, and a share for each text's length.
  std::shared_ptr<const Text> text;
  std::shared_ptr<const std::vector<Value>> items;
  std::shared_ptr<Fields> fields;  ///< Only a namespace's ever change.

  [[nodiscard]] bool is(Kind wanted) const { return kind == wanted; }
  [[nodiscard]] bool is_number() const { return is(Kind::boolean) || is(Kind::integer) || is(Kind::real); }
  [[nodiscard]] bool is_missing() const { return is(Kind::undefined) || is(Kind::none); }
  /// A field of a dict; undefined if there is none, or if this is no dict.
  [[nodiscard]] const Value& operator[](std::string_view name) const;
};

struct Field {
  Value key;
  Value value;

  /// Empty unless the key is text.
  [[nodiscard]] std::string_view name() const { return key.text ? std::string_view(key.text->bytes) : ""; }
};

Value none();
Value boolean(bool value);
Value integer(std::int64_t value);
Value real(double value);
Value text_value(Text text);
Value text_value(std::string bytes);
Value list(std::vector<Value> items, Value::Flavour flavour = Value::Flavour::plain);
Value dict(Fields fields);

const Value& field_of(const Fields& fields, std::string_view name);
/// Replaces the field of that name, or adds it.
void put(Fields& fields, std::string_view name, Value value);

bool is_true(const Value& value);
bool are_equal(const Value& a, const Value& b);

/// JSON from outside. The errors are parse_json's.
Value from_json(std::string_view json, std::string_view where);

/// The arguments of Python's json.dumps.
struct JsonStyle {
  bool ascii = false;
  bool spread = false;  ///< Whether each item has a line, after `indent` for each level.
  std::string indent;
  std::string comma = ", ";
  std::string colon = ": ";
  bool sorted = false;
};
Text to_json(const Value& value, const JsonStyle& style = {});
/// Python's str, and its repr.
Text to_text(const Value& value);
Text to_source(const Value& value);
/// "string", "number" and so on.
std::string_view json_type_of(const Value& value);

/// A template is past a limit, or needs a feature that is not here. Another conversation would not help.
class Unsupported : public InputError {
 public:
  using InputError::InputError;
};

[[noreturn]] void unsupported(std::string_view what);
/// For what would raise an exception in Python too.
[[noreturn]] void fail_on(std::string_view what);

}  // namespace zt::data::jinja
