#pragma once

// The fields of a record or of a turn, by our names for them.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "config/config.hpp"
#include "data/chat/conversation.hpp"
#include "data/findings.hpp"

namespace zt::data {

/// Follows data.columns and data.ignore_fields, and knows which fields have been taken. Its errors do not say where.
class FieldReader {
 public:
  /// A record, or with `is_turn`, a turn, of whose names data.columns changes only "role" and "content".
  FieldReader(const jinja::Value& object, const DataConfig& data, Findings& findings, bool is_turn = false);

  /// Undefined if it is absent, null or NaN, which tables have where a row lacks a field.
  [[nodiscard]] const jinja::Value& peek(std::string_view ours) const;
  [[nodiscard]] bool has(std::string_view ours) const { return !peek(ours).is_missing(); }
  /// The first of these that it has.
  [[nodiscard]] std::optional<std::string_view> first_of(std::initializer_list<std::string_view> names) const;
  [[nodiscard]] bool is_mapped(std::string_view ours) const { return name_of(ours) != ours; }
  /// The file's name for a field.
  [[nodiscard]] std::string_view name_of(std::string_view ours) const;

  const jinja::Value& take(std::string_view ours);
  std::string take_text(std::string_view ours);
  std::string take_text_if_any(std::string_view ours) { return has(ours) ? take_text(ours) : ""; }
  /// A list, which may be given as its JSON. Empty if it is absent.
  std::vector<jinja::Value> take_list(std::string_view ours);
  /// Those that hold something, and have not been taken.
  [[nodiscard]] jinja::Fields rest() const;

  [[nodiscard]] const DataConfig& data() const { return *data_; }
  [[nodiscard]] Findings& findings() const { return *findings_; }

 private:
  [[nodiscard]] bool is_ignored(std::string_view name) const;

  jinja::Value object_;
  const DataConfig* data_;
  Findings* findings_;
  bool is_turn_;
  std::vector<std::string_view> taken_;
};

bool holds_something(const jinja::Value& value);
/// The list or object that a text spells in JSON, as a table's cell may; any other value as it is.
jinja::Value unpacked(const jinja::Value& value);
/// true, false, 1 or 0, or such a text.
std::optional<bool> as_mark(const jinja::Value& value);

/// Adds the turns of the list in a record's field. It is an InputError if there is none.
void append_turns(FieldReader& record, std::string_view field, std::vector<Turn>& turns);

}  // namespace zt::data
