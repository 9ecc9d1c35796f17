// Values as Python prints them: str, repr and json.dumps.

#include <utf8proc.h>

#include <algorithm>
#include <cmath>

#include "data/jinja/value.hpp"
#include "data/tokenizer/unicode.hpp"

namespace zt::data::jinja {
namespace {

using Kind = Value::Kind;

std::string real_text(double value) {
  std::string text = fmt::format("{}", value);
  return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
}

/// In quotes. `escape` gives the spelling of a character that needs one, and otherwise nothing.
template <class Escape>
Text quoted(const Text& text, char quote, const Escape& escape) {
  constexpr std::string_view controls = "\n\r\t\\";
  Text result{{quote}};
  result.append(text.rewritten([&](std::string_view rest) {
    std::string spelled;
    for (Character next; !rest.empty(); rest.remove_prefix(next.size)) {
      next = first_character(rest);
      if (const std::size_t at = controls.find(rest[0]); at != std::string_view::npos || rest[0] == quote) {
        spelled += {'\\', rest[0] == quote ? quote : "nrt\\"[at]};
      } else if (next.code >= ' ' && next.code < 0x7f) {
        spelled += rest[0];
      } else {
        const std::string escaped = escape(static_cast<std::uint32_t>(next.code));
        spelled += escaped.empty() ? rest.substr(0, next.size) : escaped;
      }
    }
    return spelled;
  }));
  result.bytes += quote;
  return result;
}

Text json_string_of(const Text& text, bool ascii) {
  return quoted(text, '"', [&](std::uint32_t code) -> std::string {
    if (code == '\b' || code == '\f') return code == '\b' ? "\\b" : "\\f";
    if (code >= ' ' && !ascii) return "";
    if (code <= 0xffff) return fmt::format("\\u{:04x}", code);
    return fmt::format("\\u{:04x}\\u{:04x}", 0xd800 + ((code - 0x10000) >> 10U), 0xdc00 + (code & 0x3ffU));
  });
}

Text python_string_of(const Text& text) {
  const bool doubles = text.bytes.find('\'') != std::string::npos && text.bytes.find('"') == std::string::npos;
  return quoted(text, doubles ? '"' : '\'', [](std::uint32_t code) -> std::string {
    const char category = utf8proc_category_string(static_cast<utf8proc_int32_t>(code))[0];
    if (category != 'C' && category != 'Z') return "";
    if (code <= 0xff) return fmt::format("\\x{:02x}", code);
    return code <= 0xffff ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
  });
}

std::string json_scalar(const Value& value) {
  if (value.is(Kind::none)) return "null";
  if (value.is(Kind::boolean)) return is_true(value) ? "true" : "false";
  if (!value.is_number()) fail_on("tojson of something undefined, or that is no data");
  if (std::isfinite(value.real)) return to_text(value).bytes;
  if (std::isnan(value.real)) return "NaN";
  return value.real < 0 ? "-Infinity" : "Infinity";
}

void append_json(const Value& value, const JsonStyle& style, int level, Text& into) {
  if (value.is(Kind::text)) return into.append(json_string_of(*value.text, style.ascii));
  const bool is_list = value.is(Kind::list) && value.flavour != Value::Flavour::generator;
  if (!is_list && !value.is(Kind::dict)) return into.append(json_scalar(value));
  const auto new_line = [&](int depth) {
    for (int i = 0; style.spread && i <= depth; ++i) into.append(i == 0 ? "\n" : style.indent);
  };
  Fields fields = is_list ? Fields{} : *value.fields;
  if (style.sorted) std::ranges::stable_sort(fields, {}, &Field::name);
  const std::size_t count = is_list ? value.items->size() : fields.size();
  into.append(is_list ? "[" : "{");
  for (std::size_t i = 0; i < count; ++i) {
    if (i > 0) into.append(style.comma);
    new_line(level + 1);
    if (!is_list) {
      const Value& key = fields[i].key;
      into.append(json_string_of(key.is(Kind::text) ? *key.text : Text{json_scalar(key)}, style.ascii));
      into.append(style.colon);
    }
    append_json(is_list ? (*value.items)[i] : fields[i].value, style, level + 1, into);
  }
  if (count > 0) new_line(level);
  into.append(is_list ? "]" : "}");
}

}  // namespace

Text to_json(const Value& value, const JsonStyle& style) {
  Text text;
  append_json(value, style, 0, text);
  return text;
}

Text to_source(const Value& value) {
  if (value.is(Kind::undefined)) return {"Undefined"};
  if (value.is(Kind::text)) return python_string_of(*value.text);
  if (!value.is(Kind::list) && !value.is(Kind::dict)) return to_text(value);
  if (value.flavour == Value::Flavour::generator) unsupported("a generator that is printed");
  const bool tuple = value.flavour == Value::Flavour::tuple;
  std::string_view brackets = tuple ? "()" : "[]";
  if (value.is(Kind::dict)) brackets = "{}";
  const std::size_t count = value.is(Kind::dict) ? value.fields->size() : value.items->size();
  Text text{{brackets.front()}};
  for (std::size_t i = 0; i < count; ++i) {
    if (i > 0) text.append(", ");
    if (value.is(Kind::dict)) {
      text.append(to_source((*value.fields)[i].key));
      text.append(": ");
    }
    text.append(to_source(value.is(Kind::dict) ? (*value.fields)[i].value : (*value.items)[i]));
  }
  if (tuple && count == 1) text.append(",");
  text.append(brackets.substr(1));
  return text;
}

Text to_text(const Value& value) {
  switch (value.kind) {
    case Kind::undefined:
      return {};
    case Kind::none:
      return {"None"};
    case Kind::boolean:
      return {is_true(value) ? "True" : "False"};
    case Kind::integer:
      return {std::to_string(value.number)};
    case Kind::real:
      return {real_text(value.real)};
    case Kind::text:
      return *value.text;
    case Kind::list:
    case Kind::dict:
      return to_source(value);
    default:
      unsupported("a namespace, a loop or a function that is printed");
  }
}

}  // namespace zt::data::jinja
