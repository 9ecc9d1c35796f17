#include "data/records/fields.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>

#include "data/tokenizer/unicode.hpp"
#include "support/text.hpp"

namespace zt::data {

using jinja::Value;

bool holds_something(const Value& value) {
  if (value.is(Value::Kind::real)) return !std::isnan(value.real);
  if (value.text && (value.text->bytes == "[]" || value.text->bytes == "null")) return false;
  return value.is_number() || is_true(value);
}

Value unpacked(const Value& value) {
  const std::string_view text = value.text ? std::string_view(value.text->bytes) : "";
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos || (text[first] != '[' && text[first] != '{')) return value;
  try {
    return jinja::from_json(text, "");
  } catch (const InputError&) {
    return value;
  }
}

std::optional<bool> as_mark(const Value& value) {
  const std::string word = value.text ? lower_case(value.text->bytes.substr(0, 8)) : "";
  if (value.is_number() ? value.real == 1 : word == "true" || word == "1" || word == "1.0") return true;
  if (value.is_number() ? value.real == 0 : word == "false" || word == "0" || word == "0.0") return false;
  return std::nullopt;
}

FieldReader::FieldReader(const Value& object, const DataConfig& data, Findings& findings, bool is_turn)
    : object_(object), data_(&data), findings_(&findings), is_turn_(is_turn) {}

bool FieldReader::is_ignored(std::string_view name) const {
  return std::ranges::any_of(data_->ignore_fields, [&](const std::string& pattern) {
    return pattern == name || ::fnmatch(pattern.c_str(), std::string(name).c_str(), FNM_NOESCAPE) == 0;
  });
}

/// Files of several shapes may be trained on together, so one that lacks a named column keeps our name.
std::string_view FieldReader::name_of(std::string_view ours) const {
  if (data_->columns.empty() || is_turn_ != (ours == "role" || ours == "content")) return ours;
  const auto found = data_->columns.find(std::string(ours));
  return found != data_->columns.end() && !object_[found->second].is(Value::Kind::undefined) ? found->second : ours;
}

const Value& FieldReader::peek(std::string_view ours) const {
  static const Value absent;
  const std::string_view name = name_of(ours);
  const Value& value = object_[name];
  if (value.is_missing() || (value.is(Value::Kind::real) && std::isnan(value.real))) return absent;
  const bool stands_for_another =
      !is_turn_ && name == ours && std::ranges::any_of(data_->columns, [&](const auto& column) {
        return column.second == name && column.first != name && column.first != "role" && column.first != "content";
      });
  return stands_for_another || (name == ours && is_ignored(name)) ? absent : value;
}

std::optional<std::string_view> FieldReader::first_of(std::initializer_list<std::string_view> names) const {
  const auto* found = std::ranges::find_if(names, [&](std::string_view name) { return has(name); });
  return found == names.end() ? std::nullopt : std::optional(*found);
}

const Value& FieldReader::take(std::string_view ours) {
  const Value& value = peek(ours);
  if (value.is_missing()) return value;
  taken_.push_back(name_of(ours));
  if (data_->columns.contains(std::string(ours)) && data_->columns.at(std::string(ours)) == name_of(ours)) {
    findings_->note(Finding::used_column, ours);
  }
  return value;
}

std::string FieldReader::take_text(std::string_view ours) {
  const Value& value = take(ours);
  // Naming a column of whole numbers, such as the answers to sums, says that they are meant as text.
  const bool is_named = data_->columns.contains(std::string(ours));
  if (value.text || (is_named && value.is(Value::Kind::integer)))
    return value.text ? value.text->bytes : to_text(value).bytes;
  throw InputError("{} is {}, and must be a string; mend or remove the line", excerpt(name_of(ours)),
                   value.is_missing() ? "missing" : fmt::format("a JSON {}", json_type_of(value)));
}

std::vector<Value> FieldReader::take_list(std::string_view ours) {
  const Value& value = take(ours);
  if (!holds_something(value)) return {};
  if (const Value list = unpacked(value); list.items) return *list.items;
  throw InputError("{} must be a list{}; mend or remove the line", excerpt(name_of(ours)),
                   value.text ? ", or a list written as JSON, with double quotes" : "");
}

jinja::Fields FieldReader::rest() const {
  jinja::Fields left;
  std::ranges::copy_if(*object_.fields, std::back_inserter(left), [&](const jinja::Field& field) {
    return std::ranges::find(taken_, field.name()) == taken_.end() && holds_something(field.value) &&
           !is_ignored(field.name());
  });
  return left;
}

}  // namespace zt::data
