#include <algorithm>
#include <cmath>
#include <utility>

#include "data/jinja/library.hpp"
#include "data/tokenizer/unicode.hpp"
#include "support/text.hpp"

namespace zt::data::jinja {
namespace {

using Kind = Value::Kind;

constexpr std::int64_t most_items = 1 << 20;

const Value* find_key(const Value& container, const Value& key) {
  const auto found = std::ranges::find_if(container.fields->rbegin(), container.fields->rend(),
                                          [&](const Field& field) { return are_equal(field.key, key); });
  return found == container.fields->rend() ? nullptr : &found->value;
}

bool is_method_of(const Value& value, const Value& key) {
  if (!value.is(Kind::dict) || !key.is(Kind::text)) return false;
  const std::string& name = key.text->bytes;
  return name == "items" || name == "keys" || name == "values" || name == "get" || name == "copy";
}

Value loop_state(const Value& loop, std::string_view name) {
  const std::int64_t index = loop.number;
  const std::int64_t count = std::ssize(*loop.items);
  if (name == "index0" || name == "index") return integer(index + (name == "index" ? 1 : 0));
  if (name == "revindex0" || name == "revindex") return integer(count - index - (name == "revindex" ? 0 : 1));
  if (name == "first" || name == "last") return boolean(index == (name == "first" ? 0 : count - 1));
  if (name == "length") return integer(count);
  if (name == "depth0" || name == "depth") return integer(name == "depth" ? 1 : 0);
  if (name == "previtem" && index > 0) return (*loop.items)[index - 1];
  if (name == "nextitem" && index < count - 1) return (*loop.items)[index + 1];
  return {};
}

/// Where each character of a text starts, and then its end.
std::vector<std::size_t> character_bounds(std::string_view bytes) {
  std::vector<std::size_t> bounds{0};
  while (bounds.back() < bytes.size())
    bounds.push_back(bounds.back() + first_character(bytes.substr(bounds.back())).size);
  return bounds;
}

/// Python's `%` on a string, without widths.
Value filled(const Text& form, const std::vector<Value>& values) {
  Text text;
  std::size_t done = 0;
  std::size_t used = 0;
  for (std::size_t at = form.bytes.find('%'); at != std::string::npos; at = form.bytes.find('%', done)) {
    text.append(form.part({done, at}));
    const char letter = form.bytes[at + 1];
    if (letter != '%' && letter != 's' && letter != 'd' && letter != 'r')
      unsupported("the format " + excerpt(form.bytes));
    if (letter != '%' && used == values.size()) fail_on("a format with too few values");
    if (letter == '%') text.append("%");
    if (letter == 's') text.append(to_text(values[used++]));
    if (letter == 'r') text.append(to_source(values[used++]));
    if (letter == 'd') text.append(std::to_string(to_integer(values[used++])));
    done = at + 2;
  }
  if (used < values.size()) fail_on("a format with too many values");
  text.append(form.part({done, form.bytes.size()}));
  return text_value(std::move(text));
}

Value repeated(const Value& value, std::int64_t times) {
  const std::vector<Value> once = value.is(Kind::list) ? *value.items : std::vector{value};
  if (times > most_items / std::max<std::int64_t>(std::ssize(once), 1)) unsupported("so long a list");
  std::vector<Value> all;
  for (std::int64_t i = 0; i < times; ++i) all.insert(all.end(), once.begin(), once.end());
  return value.is(Kind::list) ? list(std::move(all)) : joined(all, {});
}

Value arithmetic(std::string_view name, const Value& left, const Value& right) {
  if (!left.is_number() || !right.is_number()) {
    fail_on(fmt::format("{} {} {}", json_type_of(left), name, json_type_of(right)));
  }
  const double a = left.real;
  const double b = right.real;
  if (b == 0 && (name == "/" || name == "//" || name == "%")) fail_on("a division by zero");
  double result = a + b;
  if (name == "-") result = a - b;
  if (name == "*") result = a * b;
  if (name == "**") result = std::pow(a, b);
  if (name == "/") result = a / b;
  if (name == "//") result = std::floor(a / b);
  if (name == "%") result = a - (b * std::floor(a / b));
  if (name == "/" || (name == "**" && b < 0) || left.is(Kind::real) || right.is(Kind::real)) return real(result);
  // Up to here, a double holds each whole number.
  if (std::max({std::abs(a), std::abs(b), std::abs(result)}) > 0x1p52) unsupported("so large a number");
  return integer(static_cast<std::int64_t>(result));
}

Value sum_of(const Value& left, const Value& right) {
  if (left.is(Kind::text) && right.is(Kind::text)) {
    if (left.flavour == Value::Flavour::plain && right.flavour == left.flavour) return joined({left, right}, {});
    Value both = joined({escaped(left), escaped(right)}, {});
    both.flavour = Value::Flavour::markup;
    return both;
  }
  if (!left.is(Kind::list) || !right.is(Kind::list) || left.flavour != right.flavour) {
    return arithmetic("+", left, right);
  }
  std::vector<Value> both = *left.items;
  both.insert(both.end(), right.items->begin(), right.items->end());
  return list(std::move(both), left.flavour);
}

}  // namespace

const Text& text_in(const Value& value) {
  if (!value.is(Kind::text)) fail_on(fmt::format("{} in place of a string", json_type_of(value)));
  return *value.text;
}

std::int64_t to_integer(const Value& value) {
  if (!value.is_number() || value.is(Kind::real))
    fail_on(fmt::format("{} in place of an integer", json_type_of(value)));
  if (std::abs(value.real) > 0x1p52) unsupported("so large a number");
  return value.number;
}

std::vector<Value> items_of(const Value& value) {
  if (value.is(Kind::list)) return *value.items;
  std::vector<Value> items;
  if (value.is(Kind::dict)) {
    for (const Field& field : *value.fields) items.push_back(field.key);
  } else if (value.is(Kind::text)) {
    const std::vector<std::size_t> bounds = character_bounds(value.text->bytes);
    if (std::ssize(bounds) > most_items) unsupported("so long a list");
    for (std::size_t i = 1; i < bounds.size(); ++i)
      items.push_back(text_value(value.text->part({bounds[i - 1], bounds[i]})));
  } else if (!value.is(Kind::undefined)) {
    fail_on(fmt::format("{} in place of a list", json_type_of(value)));
  }
  return items;
}

bool contains(const Value& container, const Value& item) {
  if (container.is(Kind::text)) return container.text->bytes.find(text_in(item).bytes) != std::string::npos;
  if (container.is(Kind::dict)) return find_key(container, item) != nullptr;
  return std::ranges::any_of(items_of(container), [&](const Value& held) { return are_equal(held, item); });
}

bool is_less(const Value& a, const Value& b) {
  if (a.is_number() && b.is_number()) return a.real < b.real;
  if (a.is(Kind::text) && b.is(Kind::text)) return a.text->bytes < b.text->bytes;
  if (!a.is(Kind::list) || !b.is(Kind::list)) fail_on(fmt::format("{} < {}", json_type_of(a), json_type_of(b)));
  const auto [x, y] = std::ranges::mismatch(*a.items, *b.items, are_equal);
  return y != b.items->end() && (x == a.items->end() || is_less(*x, *y));
}

Value item_at(const Value& value, const Value& key) {
  if (value.is(Kind::undefined)) fail_on(fmt::format("{} of something undefined", excerpt(to_text(key).bytes)));
  if (value.is(Kind::loop)) return loop_state(value, to_text(key).bytes);
  if (value.fields != nullptr) {
    if (const Value* found = find_key(value, key)) return *found;
    return {.kind = is_method_of(value, key) ? Kind::function : Kind::undefined, .number = -1};
  }
  if (!key.is(Kind::integer)) return {};
  if (value.is(Kind::text)) {
    const Value one = slice(value, key, key.number == -1 ? Value{} : integer(to_integer(key) + 1), {});
    return is_true(one) ? one : Value{};
  }
  if (!value.is(Kind::list) || value.flavour == Value::Flavour::generator) return {};
  const std::int64_t index = key.number < 0 ? key.number + std::ssize(*value.items) : key.number;
  return index >= 0 && index < std::ssize(*value.items) ? (*value.items)[index] : Value{};
}

Value attribute_at(const Value& value, const Value& key) {
  return is_method_of(value, key) ? Value{.kind = Kind::function, .number = -1} : item_at(value, key);
}

Value slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (!value.is(Kind::text) && !value.is(Kind::list)) fail_on(fmt::format("a slice of {}", json_type_of(value)));
  const std::vector<std::size_t> bounds = character_bounds(value.text ? std::string_view(value.text->bytes) : "");
  const std::int64_t count = value.text ? std::ssize(bounds) - 1 : std::ssize(*value.items);
  const std::int64_t stride = step.is_missing() ? 1 : to_integer(step);
  if (stride == 0) fail_on("a slice with a step of zero");
  const std::int64_t lowest = stride > 0 ? 0 : -1;
  const auto bound = [&](const Value& given, bool at_low_end) {
    if (given.is_missing()) return at_low_end ? lowest : count + lowest;
    return std::clamp(to_integer(given) + (given.number < 0 ? count : 0), lowest, count + lowest);
  };
  const std::int64_t begin = bound(start, stride > 0);
  const std::int64_t end = bound(stop, stride < 0);
  if (value.text && stride == 1) return text_value(value.text->part({bounds[begin], bounds[std::max(begin, end)]}));
  const std::vector<Value> items = items_of(value);
  std::vector<Value> taken;
  for (std::int64_t at = begin; stride > 0 ? at < end : at > end; at += stride) taken.push_back(items[at]);
  return value.text ? joined(taken, {}) : list(std::move(taken), value.flavour);
}

Value joined(const std::vector<Value>& items, const Text& separator) {
  Text text;
  for (const Value& item : items) {
    if (&item != items.data()) text.append(separator);
    text.append(item.text ? *item.text : to_text(item));
  }
  return text_value(std::move(text));
}

Value escaped(const Value& value) {
  if (value.flavour == Value::Flavour::markup) return value;
  Value safe = text_value(to_text(value).rewritten([](std::string_view part) {
    std::string text = replace_all(replace_all(replace_all(part, "&", "&amp;"), "<", "&lt;"), ">", "&gt;");
    return replace_all(replace_all(text, "'", "&#39;"), "\"", "&#34;");
  }));
  safe.flavour = Value::Flavour::markup;
  return safe;
}

Value apply_operator(std::string_view name, const Value& left, const Value& right) {
  if (name == "==" || name == "!=") return boolean(are_equal(left, right) == (name == "=="));
  if (name == "+") return sum_of(left, right);
  if (name == "~") return joined({left, right}, {});
  if (name == "in") return boolean(contains(right, left));
  if (name == "<" || name == ">=") return boolean(is_less(left, right) == (name == "<"));
  if (name == ">" || name == "<=") return boolean(is_less(right, left) == (name == ">"));
  if (name == "%" && left.is(Kind::text)) {
    return filled(*left.text, right.flavour == Value::Flavour::tuple ? *right.items : std::vector{right});
  }
  if (name == "*" && (left.is(Kind::text) || left.is(Kind::list))) return repeated(left, to_integer(right));
  if (name == "*" && (right.is(Kind::text) || right.is(Kind::list))) return repeated(right, to_integer(left));
  return arithmetic(name, left, right);
}

}  // namespace zt::data::jinja
