#pragma once

// What a template can do with values: Python's operators and methods, and Jinja's filters, tests and functions.

#include <string_view>
#include <vector>

#include "data/jinja/value.hpp"

namespace zt::data::jinja {

struct Arguments {
  std::vector<Value> listed;
  Fields named;

  /// The argument at that place, or of that name. Undefined if it was not given.
  [[nodiscard]] const Value& at(std::size_t index, std::string_view name = "") const {
    return index < listed.size() ? listed[index] : field_of(named, name);
  }
};

/// Each fails on a value of another type.
const Text& text_in(const Value& value);
std::int64_t to_integer(const Value& value);
std::vector<Value> items_of(const Value& value);

bool contains(const Value& container, const Value& item);
bool is_less(const Value& a, const Value& b);
/// `value[key]`, and `value.key`, which prefers a dict's method to its field.
Value item_at(const Value& value, const Value& key);
Value attribute_at(const Value& value, const Value& key);
Value slice(const Value& value, const Value& start, const Value& stop, const Value& step);
Value joined(const std::vector<Value>& items, const Text& separator);
/// With HTML's escapes, unless it is marked safe already.
Value escaped(const Value& value);
Value apply_operator(std::string_view name, const Value& left, const Value& right);

Value call_method(std::string_view name, const Value& subject, const Arguments& arguments);
Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments);
bool passes_test(std::string_view name, const Value& subject, const Value& argument);
bool is_function(std::string_view name);
Value call_function(std::string_view name, const Arguments& arguments);

}  // namespace zt::data::jinja
