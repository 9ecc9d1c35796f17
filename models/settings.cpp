#include "models/settings.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "config/field.hpp"
#include "support/text.hpp"
#include "support/wording.hpp"

namespace zt {
namespace {

constexpr std::int64_t config_limit_bytes = std::int64_t{4} << 20;

/// Only these tables are read key by key. Any other passes on whole, whatever its keys' names.
bool is_opened(const std::string& key) {
  return key == "rope_parameters" || key == "rope_scaling" || key == "rope_parameters.full_attention" ||
         key == "rope_parameters.sliding_attention";
}

constexpr std::size_t longest_shown_bytes = 60;

/// A value as the config's other tables read theirs, where "64" is a number. Transformers reads no text so.
Datum scalar(const Json& value, bool is_inline) {
  return value.is_structured() || (value.is_string() && !is_inline) ? Datum{}
                                                                    : parse_json_datum(format_json(value), "");
}

bool is_among(const Json& value, const std::vector<std::string>& allowed) {
  return value.is_string() && std::ranges::count(allowed, value.get<std::string>()) > 0;
}

/// Where a key lies in the whole of config.json.
Json::json_pointer pointer_to(const std::string& key) {
  for (std::size_t dot = key.rfind('.'); dot != std::string::npos && dot > 0; dot = key.rfind('.', dot - 1)) {
    if (is_opened(key.substr(0, dot))) return pointer_to(key.substr(0, dot)) / key.substr(dot + 1);
  }
  return Json::json_pointer() / key;
}

void set_at(Json& whole, const Json::json_pointer& where, const Json& value) {
  if (const Json::json_pointer table = where.parent_pointer();
      !table.empty() && !(whole.contains(table) && whole[table].is_object())) {
    set_at(whole, table, Json::object());
  }
  whole[where] = value;
}

}  // namespace

struct Settings::Entry {
  Json value;
  std::string spelling;    ///< The key as it was written; empty for a default.
  std::string inline_key;  ///< The config's key that set it, if one did.
};

Settings::Settings(const Config& config, const std::filesystem::path& folder, Problems& problems)
    : config_(config), problems_(problems), earlier_problems_(problems.lines().size()) {
  if (!folder.empty()) {
    file_ = (folder / "config.json").string();
    const Json inherited = read_json(file_, config_limit_bytes);
    if (!inherited.is_object()) throw InputError("{}: it holds no JSON object; fetch the model again", file_);
    for (const auto& [key, value] : inherited.items()) insert(key, value, "");
  }
  for (const auto& [key, text] : config.model.keys) {
    insert(key, parse_json(text, config.origin("model." + key)), key);
  }
}

Settings::~Settings() = default;

void Settings::insert(const std::string& key, const Json& value, const std::string& inline_key) {
  if (is_opened(key) && value.is_object()) {
    for (const auto& [name, member] : value.items()) insert(fmt::format("{}.{}", key, name), member, inline_key);
  } else if (!is_opened(key) || value.is_null()) {
    entries_[key] = std::make_unique<Entry>(Entry{value, key, inline_key});
  } else {
    problems_.add(inline_key.empty() ? file_ : config_.origin("model." + key),
                  fmt::format("{} = {} must be a table", key, abridged(format_json(value), longest_shown_bytes)));
  }
}

std::vector<std::string> Settings::keys_under(const std::string& key) const {
  std::vector<std::string> keys;
  for (const auto& [name, entry] : entries_) {
    if (name == key || name.starts_with(key + ".")) keys.push_back(name);
  }
  return keys;
}

void Settings::erase(const std::string& key, bool inline_too) {
  for (const std::string& name : keys_under(key)) {
    if (inline_too || entries_[name]->inline_key.empty()) entries_.erase(name);
  }
}

void Settings::disinherit(const std::string& key) { erase(key, false); }

void Settings::assume(const std::string& key, const std::string& value) {
  if (has(key)) return;
  erase(key, true);
  insert(key, Json::parse(value), "");
  for (const std::string& name : keys_under(key)) entries_[name]->spelling.clear();
}

void Settings::enter_text_config(bool tied_by_default) {
  outer_ = std::make_unique<Json>(read_json(file_, config_limit_bytes));
  Json inner = outer_->value("text_config", Json());
  if (!inner.is_object() && !inner.is_null()) complain({}, show("text_config") + " must be a table");
  if (!inner.is_object()) inner = Json::object();
  // The head belongs to the whole model, and some files name the special tokens only there.
  inner["tie_word_embeddings"] =
      outer_->value("tie_word_embeddings", inner.value("tie_word_embeddings", Json(tied_by_default)));
  for (const char* key : {"bos_token_id", "eos_token_id"}) {
    if (!inner.contains(key) && outer_->contains(key)) inner[key] = outer_->at(key);
  }
  std::erase_if(entries_, [](const auto& entry) { return entry.second->inline_key.empty(); });
  for (const auto& [key, value] : inner.items()) {
    if (!config_.model.keys.contains(key) || is_opened(key)) insert(key, value, "");
  }
  for (const auto& [key, text] : config_.model.keys) {
    if (is_opened(key) && Json::parse(text).is_object()) insert(key, Json::parse(text), key);
  }
}

void Settings::rename(const std::string& from, const std::string& to) {
  declared_.push_back(from);
  for (const std::string& name : keys_under(from)) {
    std::unique_ptr<Entry> entry = std::move(entries_.extract(name).mapped());
    if (entry->value.is_null()) continue;
    const std::string target = to + name.substr(from.size());
    if (!entry->inline_key.empty() || !is_inline(target)) entries_[target] = std::move(entry);
  }
}

void Settings::record(const std::string& key, const std::string& value) {
  erase(key, true);
  entries_[key] = std::make_unique<Entry>(Entry{Json::parse(value)});
}

Json& Settings::read(const std::string& key, const Json& fallback) {
  declared_.push_back(key);
  std::unique_ptr<Entry>& entry = entries_[key];
  if (!entry) entry = std::make_unique<Entry>(Entry{fallback});
  return entry->value;
}

void Settings::reject(const std::string& key, const Json& fallback, const std::string& wanted) {
  complain({key}, fmt::format("{} must be {}", show(key), wanted));
  entries_[key]->value = fallback;
}

std::int64_t Settings::size(const std::string& key, std::int64_t fallback, std::int64_t least, std::int64_t most) {
  Json& value = read(key, fallback);
  const std::optional<std::int64_t> whole = schema::as_whole(scalar(value, is_inline(key)));
  if (whole && *whole >= least && *whole <= most) {
    value = *whole;
    return *whole;
  }
  reject(key, fallback, fmt::format("a whole number from {} to {}", least, most));
  return fallback;
}

std::optional<std::int64_t> Settings::optional_size(const std::string& key, std::optional<std::int64_t> fallback) {
  if (read(key, fallback ? Json(*fallback) : Json()).is_null()) return std::nullopt;
  return size(key, fallback.value_or(1));
}

double Settings::positive(const std::string& key, double fallback) {
  Json& value = read(key, fallback);
  const double number = schema::as_number(scalar(value, is_inline(key))).value_or(0);
  if (number >= std::numeric_limits<float>::min() && number <= std::numeric_limits<float>::max()) {
    // Transformers refuses an integer where it expects a float.
    value = number;
    return number;
  }
  reject(key, fallback, "a number above 0 that fp32 can hold");
  return fallback;
}

std::optional<double> Settings::optional_positive(const std::string& key) {
  declared_.push_back(key);
  return has(key) ? std::optional(positive(key, 1)) : std::nullopt;
}

float Settings::probability(const std::string& key, double fallback) {
  Json& value = read(key, fallback);
  if (value.is_null()) value = 0.0;
  const double number = schema::as_number(scalar(value, is_inline(key))).value_or(-1);
  if (number < 0 || static_cast<float>(number) >= 1) {
    reject(key, fallback, "at least 0 and below 1");
  } else {
    value = number;
  }
  return value.get<float>();
}

bool Settings::flag(const std::string& key, bool fallback) {
  Json& value = read(key, fallback);
  if (value.is_null()) value = false;
  if (const std::optional<bool> given = schema::as_flag(scalar(value, is_inline(key)))) {
    value = *given;
  } else {
    reject(key, fallback, "true or false");
  }
  return value.get<bool>();
}

std::string Settings::choice(const std::string& key, const std::string& fallback,
                             const std::vector<std::string>& allowed) {
  Json& value = read(key, fallback);
  if (is_inline(key) && value.is_string() && !is_among(value, allowed)) {
    int chosen = -1;
    if (schema::one_of(allowed, {}, [&](int index) { chosen = index; }).read(scalar(value, true), {}))
      value = allowed.at(chosen);
  }
  if (!is_among(value, allowed)) {
    complain({key}, fmt::format("{} is not supported; the choices are {}", show(key), fmt::join(allowed, ", ")));
    value = fallback;
  }
  return value.get<std::string>();
}

std::vector<std::string> Settings::choices(const std::string& key, const std::vector<std::string>& allowed) {
  declared_.push_back(key);
  if (!has(key)) return {};
  const Json& value = entries_[key]->value;
  if (!value.is_array() ||
      !std::all_of(value.begin(), value.end(), [&](const Json& item) { return is_among(item, allowed); })) {
    reject(key, Json::array(), fmt::format("a list of {}", fmt::join(allowed, " and ")));
  }
  return value.get<std::vector<std::string>>();
}

std::vector<double> Settings::numbers(const std::string& key) {
  declared_.push_back(key);
  if (!has(key)) return {};
  const Json& value = read(key, {});
  const auto is_number = [](const Json& item) {
    return item.is_number() && item >= 0 && item <= std::numeric_limits<float>::max();
  };
  if (!value.is_array() || !std::all_of(value.begin(), value.end(), is_number))
    reject(key, Json::array(), "a list of numbers from 0 up");
  return value.get<std::vector<double>>();
}

std::vector<std::int32_t> Settings::token_ids(const std::string& key, std::optional<std::int64_t> fallback,
                                              std::int64_t vocab_size) {
  Json& value = read(key, fallback ? Json(*fallback) : Json());
  std::vector<std::int32_t> ids;
  // One value iterates as a list of one, and null as an empty list.
  for (const Json& item : value) {
    const std::optional<std::int64_t> id = schema::as_whole(scalar(item, is_inline(key)));
    if (id && *id >= 0 && *id < vocab_size) {
      ids.push_back(static_cast<std::int32_t>(*id));
    } else if (!id || is_inline(key)) {
      reject(key, {},
             fmt::format("a token id from 0 to {}, as the vocabulary has {} tokens", vocab_size - 1, vocab_size));
      return {};
    }
  }
  value = ids.size() > 1 ? Json(ids) : Json();
  if (ids.size() == 1) value = ids.front();
  return ids;
}

void Settings::pass_on(const std::vector<std::string>& keys) {
  declared_.insert(declared_.end(), keys.begin(), keys.end());
}

void Settings::refuse(const std::string& key, const std::string& harmless, const std::string& reason) {
  declared_.push_back(key);
  if (!has(key) || entries_[key]->value == Json::parse(harmless)) return;
  complain({key}, fmt::format("{} is not supported: {}", show(key), reason));
}

std::string Settings::value_of(const std::string& key, const std::string& without) const {
  if (entries_.contains(key)) return format_json(entries_.at(key)->value);
  Json table;
  for (const std::string& name : keys_under(key)) table[name.substr(key.size() + 1)] = entries_.at(name)->value;
  if (table.is_object()) table.erase(without);
  return format_json(table);
}

bool Settings::is_inline(const std::string& key) const {
  return entries_.contains(key) && !entries_.at(key)->inline_key.empty();
}

std::string Settings::name_of(const std::string& key) const {
  if (!entries_.contains(key) || entries_.at(key)->spelling.empty()) return "model." + key;
  return (is_inline(key) ? "model." : "") + entries_.at(key)->spelling;
}

std::string Settings::show(const std::string& key) const {
  const bool is_default = !entries_.contains(key) || entries_.at(key)->spelling.empty();
  return fmt::format("{} = {}{}", name_of(key), abridged(value_of(key), longest_shown_bytes),
                     is_default ? " (the default)" : "");
}

void Settings::complain(const std::vector<std::string>& keys, const std::string& text) {
  const auto key = std::ranges::find_if(keys, [&](const std::string& name) { return is_inline(name); });
  if (key != keys.end()) {
    problems_.add(config_.origin("model." + entries_.at(*key)->inline_key), text);
  } else {
    problems_.add(file_.empty() ? config_.origin("model.type") : file_, text);
  }
}

void Settings::report_unknown_keys(const std::string& type) {
  std::vector<std::string> candidates = declared_;
  candidates.insert(candidates.end(), {"from", "type", "freeze", "new_tokens"});
  for (const auto& [key, entry] : entries_) {
    if (entry->inline_key.empty() || std::ranges::count(declared_, key) > 0) continue;
    std::optional<std::string> meant = closest(key, candidates);
    if (meant) meant = "model." + *meant;
    if (key == "dtype" || key == "torch_dtype") meant = "precision.dtype";
    complain({key}, meant ? fmt::format("unknown key {}; did you mean {}?", name_of(key), *meant)
                          : fmt::format("unknown key {}; a {} model has no such setting", name_of(key), type));
  }
}

std::string Settings::json() const {
  Json whole = Json::object();
  for (const auto& [key, entry] : entries_) set_at(whole, pointer_to(key), entry->value);
  if (!outer_) return format_json(whole, 2) + "\n";
  Json outer = *outer_;
  for (const char* key : {"tie_word_embeddings", "dtype", "torch_dtype"}) outer[key] = whole.value(key, Json());
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id", "vocab_size"}) {
    if ((is_inline(key) || key == std::string_view("vocab_size")) && outer.contains(key)) outer[key] = whole[key];
  }
  for (const char* key : keys_of_the_folder) outer.erase(key);
  outer["text_config"] = whole;
  return format_json(outer, 2) + "\n";
}

}  // namespace zt
