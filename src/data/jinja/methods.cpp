// The methods of Python's strings, lists and dicts. Transformers' sandbox forbids those that change their subject.

#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <span>
#include <utility>

#include "data/jinja/library.hpp"
#include "data/tokenizer/unicode.hpp"
#include "support/text.hpp"

namespace zt::data::jinja {
namespace {

using Kind = Value::Kind;

constexpr std::size_t most_parts = 1 << 20;
constexpr std::size_t nowhere = std::string::npos;

/// Python also takes the four ASCII separators for white space.
bool is_space(char32_t code) { return is_white_space(code) || (code >= 0x1c && code <= 0x1f); }

Value stripped(const Text& text, const Value& characters, bool left, bool right) {
  const std::string_view bytes = text.bytes;
  const auto goes = [&](std::string_view character) {
    if (characters.is_missing()) return is_space(first_character(character).code);
    return text_in(characters).bytes.find(character) != nowhere;
  };
  Stretch kept{0, bytes.size()};
  while (left && kept.begin < kept.end) {
    const std::size_t size = first_character(bytes.substr(kept.begin)).size;
    if (!goes(bytes.substr(kept.begin, size))) break;
    kept.begin += size;
  }
  while (right && kept.begin < kept.end) {
    const std::size_t size = last_character(bytes.substr(0, kept.end)).size;
    if (!goes(bytes.substr(kept.end - size, size))) break;
    kept.end -= size;
  }
  return text_value(text.part(kept));
}

/// Each place of `separator`, or without one, each run of white space.
std::vector<Stretch> gaps_in(std::string_view bytes, const Value& separator) {
  std::vector<Stretch> gaps;
  const std::string_view sought = separator.is_missing() ? std::string_view() : text_in(separator).bytes;
  if (sought.empty() && !separator.is_missing()) unsupported("a search for an empty string");
  for (std::size_t at = 0; at < bytes.size() && (sought.empty() || (at = bytes.find(sought, at)) != nowhere);) {
    const Character next = first_character(bytes.substr(at));
    const std::size_t end = at + (sought.empty() ? next.size : sought.size());
    if (sought.empty() && is_space(next.code) && !gaps.empty() && gaps.back().end == at) {
      gaps.back().end = end;
    } else if (!sought.empty() || is_space(next.code)) {
      gaps.push_back({at, end});
    }
    if (gaps.size() > most_parts) unsupported("so long a list");
    at = end;
  }
  return gaps;
}

std::vector<Value> split(const Text& whole, const Value& separator, const Value& most, bool from_the_right = false) {
  const std::int64_t limit = most.is_missing() ? -1 : to_integer(most);
  const bool by_words = separator.is_missing();
  const Text text =
      *stripped(whole, {}, by_words && (limit < 0 || !from_the_right), by_words && (limit < 0 || from_the_right)).text;
  const std::vector<Stretch> all = gaps_in(text.bytes, separator);
  std::span<const Stretch> gaps = all;
  if (limit >= 0 && limit < std::ssize(gaps)) gaps = from_the_right ? gaps.last(limit) : gaps.first(limit);
  std::vector<Value> parts;
  std::size_t done = 0;
  for (const Stretch gap : gaps) parts.push_back(text_value(text.part({std::exchange(done, gap.end), gap.begin})));
  parts.push_back(text_value(text.part({done, text.bytes.size()})));
  if (by_words) std::erase_if(parts, [](const Value& part) { return !is_true(part); });
  return parts;
}

Value recased(const Text& text, std::string_view how) {
  bool starts = true;
  return text_value(text.rewritten([&](std::string_view rest) {
    std::string changed;
    for (Character next; !rest.empty(); rest.remove_prefix(next.size)) {
      next = first_character(rest);
      const auto code = static_cast<utf8proc_int32_t>(next.code);
      const bool upper = how == "upper" || (how != "lower" && starts);
      append_utf8(upper ? utf8proc_toupper(code) : utf8proc_tolower(code), changed);
      starts = how == "title" && utf8proc_toupper(code) == utf8proc_tolower(code);
    }
    return changed;
  }));
}

/// Python's `format`, without conversions and widths.
Value formatted(const Text& form, const Arguments& arguments) {
  Text text;
  std::size_t done = 0;
  std::size_t next = 0;
  for (std::size_t at = form.bytes.find_first_of("{}"); at != nowhere; at = form.bytes.find_first_of("{}", done)) {
    const bool doubled = form.bytes[at + 1] == form.bytes[at];
    text.append(form.part({done, at + (doubled ? 1 : 0)}));
    done = at + 2;
    if (doubled) continue;
    done = form.bytes.find('}', at + 1) + 1;
    if (done == 0 || form.bytes[at] == '}') fail_on("a format with a single brace");
    const std::string_view name = std::string_view(form.bytes).substr(at + 1, done - at - 2);
    std::size_t index = name.empty() ? next++ : nowhere;
    if (name.find_first_of(":!.[") != nowhere) unsupported("the format " + excerpt(form.bytes));
    std::from_chars(name.data(), name.data() + name.size(), index);
    text.append(to_text(arguments.at(index, name)));
  }
  text.append(form.part({done, form.bytes.size()}));
  return text_value(std::move(text));
}

bool has_end(std::string_view bytes, const Value& ends, bool at_start) {
  return std::ranges::any_of(ends.is(Kind::list) ? *ends.items : std::vector{ends}, [&](const Value& end) {
    return at_start ? bytes.starts_with(text_in(end).bytes) : bytes.ends_with(text_in(end).bytes);
  });
}

Value place_of(std::string_view name, const Value& subject, const Arguments& arguments) {
  const Value window = slice(subject, arguments.at(1), arguments.at(2), {});
  const std::string_view bytes = window.text->bytes;
  const std::string& sought = text_in(arguments.at(0)).bytes;
  const std::size_t at = name.starts_with('r') ? bytes.rfind(sought) : bytes.find(sought);
  if (at == nowhere && name.ends_with("index")) fail_on("index of a string that is not there");
  if (at == nowhere) return integer(-1);
  const Value skipped = slice(subject, {}, arguments.at(1).is_missing() ? integer(0) : arguments.at(1), {});
  const auto characters = [](std::string_view part) {
    return std::ssize(part) - std::ranges::count_if(part, is_continuation_byte);
  };
  return integer(characters(skipped.text->bytes) + characters(bytes.substr(0, at)));
}

std::optional<Value> text_method(std::string_view name, const Value& subject, const Arguments& arguments) {
  const Text& text = *subject.text;
  const Value& first = arguments.at(0, "sep");
  if (name == "strip" || name == "lstrip" || name == "rstrip")
    return stripped(text, first, name != "rstrip", name != "lstrip");
  if (name == "startswith" || name == "endswith") return boolean(has_end(text.bytes, first, name == "startswith"));
  if (name == "split" || name == "rsplit")
    return list(split(text, first, arguments.at(1, "maxsplit"), name == "rsplit"));
  if (name == "replace")
    return joined(split(text, text_value(text_in(first)), arguments.at(2, "count")), text_in(arguments.at(1)));
  if (name == "upper" || name == "lower" || name == "title" || name == "capitalize") return recased(text, name);
  if (name == "format") return formatted(text, arguments);
  if (name == "join") return joined(items_of(first), text);
  if (name == "count") return integer(std::ssize(gaps_in(text.bytes, first)));
  if (name == "find" || name == "rfind" || name == "index" || name == "rindex")
    return place_of(name, subject, arguments);
  if (name == "isdigit") return boolean(is_true(subject) && text.bytes.find_first_not_of("0123456789") == nowhere);
  if (name == "isspace") return boolean(is_true(subject) && !is_true(stripped(text, {}, true, true)));
  if (name == "removeprefix" || name == "removesuffix") {
    const std::size_t gone = has_end(text.bytes, first, name == "removeprefix") ? text_in(first).bytes.size() : 0;
    return text_value(
        text.part(name == "removeprefix" ? Stretch{gone, text.bytes.size()} : Stretch{0, text.bytes.size() - gone}));
  }
  if (name == "partition" || name == "rpartition") {
    std::vector<Value> parts = split(text, first, integer(1), name == "rpartition");
    if (parts.size() == 2) parts.insert(parts.begin() + 1, first);
    parts.insert(name == "partition" ? parts.end() : parts.begin(), 3 - parts.size(), text_value(""));
    return list(std::move(parts), Value::Flavour::tuple);
  }
  if (name != "splitlines") return std::nullopt;
  const Text lines = joined(split(text, text_value("\r\n"), {}), {"\n"}).text->rewritten([](std::string_view part) {
    return replace_all(part, "\r", "\n");
  });
  std::vector<Value> parts = split(lines, text_value("\n"), {});
  if (!is_true(parts.back())) parts.pop_back();
  return list(std::move(parts));
}

std::optional<Value> dict_method(std::string_view name, const Value& subject, const Arguments& arguments) {
  if (name == "get") {
    if (contains(subject, arguments.at(0))) return item_at(subject, arguments.at(0));
    return arguments.listed.size() > 1 ? arguments.at(1) : none();
  }
  if (name != "items" && name != "keys" && name != "values") return std::nullopt;
  std::vector<Value> all;
  for (const auto& [key, value] : *subject.fields) {
    all.push_back(name == "items" ? list({key, value}, Value::Flavour::tuple) : (name == "keys" ? key : value));
  }
  return list(std::move(all));
}

std::optional<Value> list_method(std::string_view name, const Value& subject, const Arguments& arguments) {
  const auto is_sought = [&](const Value& item) { return are_equal(item, arguments.at(0)); };
  if (name == "count") return integer(std::ranges::count_if(*subject.items, is_sought));
  if (name != "index") return std::nullopt;
  if (!contains(subject, arguments.at(0))) fail_on("index of an item that is not there");
  return integer(std::ranges::find_if(*subject.items, is_sought) - subject.items->begin());
}

}  // namespace

Value call_method(std::string_view name, const Value& subject, const Arguments& arguments) {
  std::optional<Value> result;
  if (subject.is(Kind::text)) result = text_method(name, subject, arguments);
  if (subject.is(Kind::dict)) result = dict_method(name, subject, arguments);
  if (subject.is(Kind::list)) result = list_method(name, subject, arguments);
  if (name == "copy" && (subject.is(Kind::dict) || subject.is(Kind::list))) result = subject;
  if (name == "cycle" && subject.is(Kind::loop) && !arguments.listed.empty()) {
    result = arguments.at(subject.number % arguments.listed.size());
  }
  if (!result) fail_on(fmt::format("the method {} of {}", excerpt(name), json_type_of(subject)));
  return *std::move(result);
}

}  // namespace zt::data::jinja
