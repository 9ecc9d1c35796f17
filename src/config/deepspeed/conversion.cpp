#include "config/deepspeed/conversion.hpp"

#include <algorithm>

#include "config/deepspeed/import.hpp"

namespace zt {
namespace {

using Kind = Datum::Kind;

std::string left_to_the_script(std::string_view ours) {
  return fmt::format("the training script fills it in; set {}", ours);
}

TomlLine line_to_fill_in(const std::string& ours) {
  const Datum meanwhile = schema::find_key(schema::default_keys(), ours)->field.write();
  TomlLine line{.key = ours, .comment = "was \"auto\""};
  if (!meanwhile.is(Kind::null)) line.comment += fmt::format("; {} until you set it", toml_text(meanwhile));
  return line;
}

}  // namespace

void Conversion::add_leaves(const Datum& table, const std::string& prefix) {
  for (const Datum& item : table.items) {
    if (item.is(Kind::table)) {
      add_leaves(item, prefix + toml_key(item.name) + '.');
    } else if (!item.is(Kind::null)) {
      leaves_[prefix + toml_key(item.name)] = {.value = &item};
    }
  }
}

const Datum* Conversion::find(const std::string& theirs) const {
  return leaves_.contains(theirs) ? leaves_.at(theirs).value : nullptr;
}

bool Conversion::is_auto(const std::string& theirs) const {
  return leaves_.contains(theirs) && find(theirs)->text == "auto";
}

const Datum* Conversion::take(const std::string& theirs) {
  if (leaves_.contains(theirs)) leaves_.at(theirs).carried = true;
  return find(theirs);
}

std::optional<bool> Conversion::take_flag(const std::string& theirs, std::string_view ours) {
  const Datum* value = take(theirs);
  const std::optional<bool> flag = value != nullptr ? schema::as_flag(*value) : std::nullopt;
  if (!flag) drop(theirs, is_auto(theirs) ? left_to_the_script(ours) : "it must be true or false");
  return flag;
}

void Conversion::take_if_same(const std::string& theirs, const Datum& ours) {
  if (leaves_.contains(theirs) && same(*find(theirs), ours)) take(theirs);
}

void Conversion::drop(const std::string& theirs, std::string_view reason) {
  if (leaves_.contains(theirs)) leaves_.at(theirs) = {.value = find(theirs), .reason = std::string(reason)};
}

void Conversion::drop_rest_of(const std::string& table, std::string_view reason) {
  for (auto& [name, leaf] : leaves_) {
    if (name.starts_with(table + '.') && !leaf.carried && leaf.reason.empty()) leaf.reason = reason;
  }
}

void Conversion::put(TomlLine line) {
  const auto found = std::ranges::find(lines_, line.key, &TomlLine::key);
  (found == lines_.end() ? lines_.emplace_back() : *found) = std::move(line);
}

bool Conversion::set(const std::string& ours, const Datum& value, std::string_view comment) {
  const schema::Field& field = schema::find_key(keys_, ours)->field;
  if (!field.read(value, {})) return false;
  put({ours, field.write(), std::string(comment)});
  return true;
}

bool Conversion::carry_as(const std::string& theirs, const std::string& ours, const Datum& value) {
  take(theirs);
  if (is_auto(theirs)) {
    drop(theirs, left_to_the_script(ours));
    if (!has(ours)) put(line_to_fill_in(ours));
    return false;
  }
  if (set(ours, value)) return true;
  drop(theirs, fmt::format("{} must be {}", ours, schema::find_key(keys_, ours)->field.expects));
  return false;
}

bool Conversion::carry(const std::string& theirs, const std::string& ours) {
  return leaves_.contains(theirs) && carry_as(theirs, ours, *find(theirs));
}

void Conversion::carry_or(const std::string& theirs, const std::string& ours, const Datum& fallback) {
  if (!carry(theirs, ours) && !is_auto(theirs)) set(ours, fallback, their_default);
}

bool Conversion::has(const std::string& ours) const {
  const auto found = std::ranges::find(lines_, ours, &TomlLine::key);
  return found != lines_.end() && !found->value.is(Kind::null);
}

NotCarried Conversion::not_carried(std::string_view where) const {
  std::multimap<int, std::string> by_line;
  for (const auto& [name, leaf] : leaves_) {
    if (!leaf.carried) by_line.emplace(leaf.value->line, name);
  }
  NotCarried lines;
  for (const auto& [line, name] : by_line) {
    const Leaf& leaf = leaves_.at(name);
    std::string_view reason = leaf.reason.empty() ? why_not_carried(name) : std::string_view(leaf.reason);
    if (reason.empty()) reason = "zerotrain has no such setting";
    const bool of_the_layout = name.starts_with("zero_optimization.") && !leaf.reason.empty();
    (of_the_layout || is_harmless(name) ? lines.harmless : lines.of_the_result)
        .push_back(fmt::format("{}:{}: {} = {}: {}", where, line, name, json_text(*leaf.value), reason));
  }
  return lines;
}

}  // namespace zt
