// Jinja's filters, tests and functions, with those that Transformers adds.

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <ctime>
#include <optional>
#include <set>
#include <utility>

#include "data/jinja/library.hpp"
#include "data/tokenizer/unicode.hpp"
#include "support/text.hpp"

namespace zt::data::jinja {
namespace {

using Kind = Value::Kind;
using Flavour = Value::Flavour;

constexpr std::size_t longest_range = 100'000;  ///< The sandbox's own limit.

Value or_else(const Value& value, const Value& otherwise) { return value.is(Kind::undefined) ? otherwise : value; }

/// What a filter's `attribute` names in an item: "function.name".
Value attribute_of(Value item, const Value& path) {
  if (path.is_missing()) return item;
  if (!path.is(Kind::text)) return item_at(item, path);
  for (const Value& name : items_of(call_method("split", path, {{text_value(".")}}))) item = item_at(item, name);
  return item;
}

/// Unless it is told otherwise, Jinja compares strings in lower case.
Value sort_key(const Value& item, const Value& attribute, const Value& case_counts) {
  const Value key = attribute_of(item, attribute);
  if (key.is(Kind::real) && std::isnan(key.real)) unsupported("a NaN among what it sorts");
  return key.is(Kind::text) && !is_true(case_counts) ? call_method("lower", key, {}) : key;
}

std::vector<Value> sorted(const std::vector<Value>& items, const Value& attribute, const Value& case_counts,
                          bool reverse) {
  Fields keyed;
  for (const Value& item : items) keyed.push_back({sort_key(item, attribute, case_counts), item});
  std::ranges::stable_sort(
      keyed, [&](const Field& a, const Field& b) { return reverse ? is_less(b.key, a.key) : is_less(a.key, b.key); });
  std::vector<Value> result;
  for (Field& field : keyed) result.push_back(std::move(field.value));
  return result;
}

Value selected(std::string_view filter, const std::vector<Value>& items, const Arguments& arguments) {
  const std::size_t test_at = filter.ends_with("attr") ? 1 : 0;
  const Value& test = arguments.at(test_at);
  std::vector<Value> kept;
  for (const Value& item : items) {
    const Value tested = test_at == 1 ? attribute_of(item, arguments.at(0)) : item;
    const bool passes =
        test.is_missing() ? is_true(tested) : passes_test(text_in(test).bytes, tested, arguments.at(test_at + 1));
    if (passes == filter.starts_with("select")) kept.push_back(item);
  }
  return list(std::move(kept), Flavour::generator);
}

Value mapped(std::vector<Value> items, const Arguments& arguments) {
  Arguments rest = arguments;
  if (!rest.listed.empty()) rest.listed.erase(rest.listed.begin());
  std::int64_t weight = 0;
  for (Value& item : items) {
    item = arguments.listed.empty()
               ? or_else(attribute_of(item, arguments.at(0, "attribute")), arguments.at(0, "default"))
               : apply_filter(text_in(arguments.at(0)).bytes, item, rest);
    weight += item.weight;
    if (weight > 64 << 20) unsupported("so large a value");
  }
  return list(std::move(items), Flavour::generator);
}

Value distinct(const std::vector<Value>& items, const Arguments& arguments) {
  std::set<std::string> seen;
  std::vector<Value> kept;
  for (const Value& item : items) {
    const Value key = sort_key(item, arguments.at(1, "attribute"), arguments.at(0, "case_sensitive"));
    if (seen.insert(to_source(key).bytes).second) kept.push_back(item);
  }
  return list(std::move(kept), Flavour::generator);
}

std::optional<Value> list_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  const auto items = [&] { return items_of(subject); };
  const auto items_if_any = [&] { return is_true(subject) ? items() : std::vector<Value>{}; };
  if (name == "list") return list(items());
  if (name == "first" || name == "last") return item_at(list(items()), integer(name == "first" ? 0 : -1));
  if (name == "reverse") return slice(subject.text ? subject : list(items(), Flavour::generator), {}, {}, integer(-1));
  if (name == "map") return mapped(items_if_any(), arguments);
  if (name == "select" || name == "reject" || name == "selectattr" || name == "rejectattr") {
    return selected(name, items_if_any(), arguments);
  }
  if (name == "unique") return distinct(items(), arguments);
  if (name == "join") {
    std::vector<Value> parts = items();
    for (Value& part : parts) part = attribute_of(part, arguments.at(1, "attribute"));
    return joined(parts, to_text(arguments.at(0, "d")));
  }
  if (name == "items") {
    return list(subject.is(Kind::undefined) ? items() : items_of(call_method(name, subject, {})), Flavour::generator);
  }
  if (name == "dictsort") {
    const Value by = integer(to_text(arguments.at(1, "by")).bytes == "value" ? 1 : 0);
    return list(sorted(items_of(call_method("items", subject, {})), by, arguments.at(0, "case_sensitive"),
                       is_true(arguments.at(2, "reverse"))));
  }
  if (name == "sort") {
    return list(sorted(items(), arguments.at(2, "attribute"), arguments.at(1, "case_sensitive"),
                       is_true(arguments.at(0, "reverse"))));
  }
  if (name == "min" || name == "max") {
    return item_at(
        list(sorted(items(), arguments.at(1, "attribute"), arguments.at(0, "case_sensitive"), name == "max")),
        integer(0));
  }
  if (name != "sum") return std::nullopt;
  Value sum = or_else(arguments.at(1, "start"), integer(0));
  if (!sum.is_number()) unsupported("a sum of what is not numbers");
  for (const Value& item : items()) sum = apply_operator("+", sum, attribute_of(item, arguments.at(0, "attribute")));
  return sum;
}

/// A number of spaces, or the text itself.
std::string indent_of(const Value& width) {
  return width.text ? width.text->bytes : apply_operator("*", text_value(" "), width).text->bytes;
}

Value indented(const Value& subject, const Arguments& arguments) {
  const std::string indent = indent_of(or_else(arguments.at(0, "width"), integer(4)));
  const std::vector<Value> lines =
      items_of(call_method("splitlines", apply_operator("+", subject, text_value("\n")), {}));
  Text text;
  for (const Value& line : lines) {
    const bool first = &line == lines.data();
    if (!first) text.append("\n");
    if (first ? is_true(arguments.at(1, "first")) : is_true(line) || is_true(arguments.at(2, "blank")))
      text.append(indent);
    text.append(*line.text);
  }
  return text_value(std::move(text));
}

Value dumped(const Value& subject, const Arguments& arguments) {
  JsonStyle style{.ascii = is_true(arguments.at(0, "ensure_ascii")), .sorted = is_true(arguments.at(3, "sort_keys"))};
  if (const Value& indent = arguments.at(1, "indent"); !indent.is_missing()) {
    style.spread = true;
    style.indent = indent_of(indent);
    style.comma = ",";
  }
  if (const Value& separators = arguments.at(2, "separators"); !separators.is_missing()) {
    style.comma = text_in(item_at(separators, integer(0))).bytes;
    style.colon = text_in(item_at(separators, integer(1))).bytes;
  }
  return text_value(to_json(subject, style));
}

std::optional<Value> text_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  const auto text = [&] { return subject.text ? subject : text_value(to_text(subject)); };
  if (name == "tojson") return dumped(subject, arguments);
  if (name == "string") return text();
  if (name == "trim") return call_method("strip", text(), {{arguments.at(0, "chars")}});
  if (name == "upper" || name == "lower" || name == "capitalize" || name == "title" || name == "replace") {
    return call_method(name, text(), arguments);
  }
  if (name == "format") return apply_operator("%", text(), list(arguments.listed, Flavour::tuple));
  if (name == "indent") return indented(subject, arguments);
  if (name == "e" || name == "escape") return escaped(subject);
  if (name != "safe") return std::nullopt;
  Value safe = text();
  safe.flavour = Flavour::markup;
  return safe;
}

std::optional<Value> number_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  if (name == "abs") return is_less(subject, integer(0)) ? apply_operator("-", integer(0), subject) : subject;
  if (name == "round" && subject.is(Kind::integer)) return subject;
  if (name == "round" && subject.is(Kind::real) && arguments.at(1, "method").is_missing()) {
    const std::int64_t digits = to_integer(or_else(arguments.at(0, "precision"), integer(0)));
    if (digits >= 0 && digits < 100)
      return real(std::strtod(fmt::format("{:.{}f}", subject.real, digits).c_str(), nullptr));
  }
  if (name != "int" && name != "float") return std::nullopt;
  double value = subject.real;
  bool is_number = subject.is_number();
  if (subject.text) {
    const std::string digits = call_method("strip", subject, {}).text->bytes;
    const auto parsed = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    is_number = parsed.ec == std::errc() && *parsed.ptr == '\0';
  }
  if (!is_number) return or_else(arguments.at(0, "default"), name == "int" ? integer(0) : real(0));
  if (name == "float") return real(value);
  if (!(std::abs(value) <= 0x1p52)) unsupported("so large a number");
  return integer(static_cast<std::int64_t>(value));
}

Value length_of(const Value& value) {
  if (value.flavour == Flavour::generator) fail_on("the length of a generator");
  if (value.items) return integer(std::ssize(*value.items));
  if (!value.text) return integer(std::ssize(items_of(value)));
  return integer(std::ssize(value.text->bytes) - std::ranges::count_if(value.text->bytes, is_continuation_byte));
}

/// SOURCE_DATE_EPOCH, the convention for repeatable output, stands for the present if it is set. Otherwise the present
/// stands still, so that two renderings of a conversation can be compared.
Value formatted_now(const std::string& format) {
  static const std::time_t start = std::time(nullptr);
  const std::optional<std::string> fixed = environment_variable("SOURCE_DATE_EPOCH");
  const std::time_t now = fixed ? std::strtoll(fixed->c_str(), nullptr, 10) : start;
  std::tm parts{};
  if (fixed) {
    ::gmtime_r(&now, &parts);
  } else {
    ::localtime_r(&now, &parts);
  }
  std::array<char, 256> text{};
  return text_value(std::string(text.data(), std::strftime(text.data(), text.size(), format.c_str(), &parts)));
}

Value range_of(const Arguments& arguments) {
  const bool from_zero = arguments.listed.size() < 2;
  const std::int64_t end = to_integer(arguments.at(from_zero ? 0 : 1));
  const std::int64_t step = to_integer(or_else(arguments.at(2), integer(1)));
  std::vector<Value> numbers;
  for (std::int64_t at = from_zero ? 0 : to_integer(arguments.at(0)); step > 0 ? at < end : at > end; at += step) {
    if (numbers.size() == longest_range) unsupported("a range of more than 100,000 numbers");
    numbers.push_back(integer(at));
  }
  return list(std::move(numbers));
}

}  // namespace

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  if (name == "length" || name == "count") return length_of(subject);
  if (name == "default" || name == "d") {
    const bool replaced = subject.is(Kind::undefined) || (is_true(arguments.at(1, "boolean")) && !is_true(subject));
    return replaced ? or_else(arguments.at(0, "default_value"), text_value("")) : subject;
  }
  for (const auto filter : {text_filter, list_filter, number_filter}) {
    if (std::optional<Value> result = filter(name, subject, arguments)) return *std::move(result);
  }
  fail_on("the filter " + excerpt(name) + ", which is not known");
}

bool passes_test(std::string_view name, const Value& subject, const Value& argument) {
  constexpr auto kinds = std::to_array<std::pair<std::string_view, Kind>>({{"undefined", Kind::undefined},
                                                                           {"none", Kind::none},
                                                                           {"string", Kind::text},
                                                                           {"mapping", Kind::dict},
                                                                           {"boolean", Kind::boolean},
                                                                           {"integer", Kind::integer},
                                                                           {"float", Kind::real},
                                                                           {"callable", Kind::function}});
  constexpr auto operators = std::to_array<std::pair<std::string_view, std::string_view>>({{"equalto", "=="},
                                                                                           {"eq", "=="},
                                                                                           {"ne", "!="},
                                                                                           {"lt", "<"},
                                                                                           {"lessthan", "<"},
                                                                                           {"le", "<="},
                                                                                           {"gt", ">"},
                                                                                           {"greaterthan", ">"},
                                                                                           {"ge", ">="},
                                                                                           {"in", "in"}});
  if (name == "defined") return !subject.is(Kind::undefined);
  for (const auto& [test, kind] : kinds) {
    if (name == test) return subject.is(kind);
  }
  for (const auto& [test, sign] : operators) {
    if (name == test || name == sign) return is_true(apply_operator(sign, subject, argument));
  }
  if (name == "number") return subject.is_number();
  if (name == "true" || name == "false") return subject.is(Kind::boolean) && is_true(subject) == (name == "true");
  if (name == "sameas") return subject.kind == argument.kind && are_equal(subject, argument);
  if (name == "odd" || name == "even") return (to_integer(subject) % 2 == 0) == (name == "even");
  if (name == "divisibleby") return !is_true(apply_operator("%", subject, argument));
  if (name == "sequence" && subject.flavour == Flavour::generator) return false;
  if (name == "iterable" || name == "sequence") {
    return subject.is(Kind::text) || subject.is(Kind::list) || subject.is(Kind::dict) || subject.is(Kind::undefined);
  }
  fail_on("the test " + excerpt(name) + ", which is not known");
}

bool is_function(std::string_view name) {
  return name == "raise_exception" || name == "namespace" || name == "dict" || name == "range" ||
         name == "strftime_now";
}

Value call_function(std::string_view name, const Arguments& arguments) {
  if (name == "raise_exception") {
    throw InputError("the chat template refuses the conversation ({})", to_text(arguments.at(0)).bytes);
  }
  if (name == "strftime_now") return formatted_now(text_in(arguments.at(0)).bytes);
  if (name == "range") return range_of(arguments);
  if (!is_function(name)) fail_on("the function " + excerpt(name) + ", which is not known");
  Fields fields;
  const Value& start = arguments.at(0);
  for (const Value& item : items_of(start)) {
    fields.push_back(start.is(Kind::dict) ? (*start.fields)[fields.size()]
                                          : Field{item_at(item, integer(0)), item_at(item, integer(1))});
  }
  for (const Field& field : arguments.named) put(fields, field.name(), field.value);
  Value made = dict(std::move(fields));
  return name == "dict" ? made : Value{.kind = Kind::space, .fields = made.fields};
}

}  // namespace zt::data::jinja
