#include "data/jinja/value.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "support/json.hpp"

namespace zt::data::jinja {
namespace {

using Kind = Value::Kind;

constexpr std::size_t longest_text_bytes = 256 << 20;
constexpr std::size_t longest_list = 1 << 20;
constexpr std::size_t bytes_per_weight = 4;
constexpr std::int64_t heaviest_value = longest_text_bytes / bytes_per_weight;

/// Nothing may hold a namespace, the one thing that changes, so no value can come to hold itself.
void nest(Value& outer, const Value& inner) {
  outer.depth = std::max(outer.depth, inner.depth + 1);
  if (inner.is(Kind::space)) unsupported("a namespace inside another value");
  if (outer.depth > nesting_limit + 8) unsupported("so deeply nested a value");
  // Values share their parts, so a few steps can make one that would take for ever to compare.
  outer.weight += inner.weight + 1;
  if (outer.weight > heaviest_value) unsupported("so large a value");
}

template <class Mark>
std::vector<Mark> marks_within(const std::vector<Mark>& marks, Stretch window) {
  std::vector<Mark> kept;
  for (auto next = std::ranges::upper_bound(marks, window.begin, {}, &Stretch::end);
       window.begin < window.end && next != marks.end() && next->begin < window.end; ++next) {
    Mark& mark = kept.emplace_back(*next);
    mark.begin = std::max(mark.begin, window.begin) - window.begin;
    mark.end = std::min(mark.end, window.end) - window.begin;
  }
  return kept;
}

class ValueBuilder final : public JsonVisitor {
 public:
  Value result() { return std::move(open_.front().front()); }

  void null() override { add(none()); }
  void flag(bool value) override { add(boolean(value)); }
  void whole(std::int64_t value) override { add(integer(value)); }
  void number(double value) override { add(real(value)); }
  void text(std::string value) override { add(text_value(std::move(value))); }
  void open() override { open_.emplace_back(); }
  void close(bool is_object) override {
    std::vector<Value> items = std::move(open_.back());
    open_.pop_back();
    if (!is_object) return add(list(std::move(items)));
    Fields fields;
    fields.reserve(items.size() / 2);
    for (std::size_t i = 0; i < items.size(); i += 2) fields.push_back({std::move(items[i]), std::move(items[i + 1])});
    add(dict(std::move(fields)));
  }

 private:
  void add(Value value) { open_.back().push_back(std::move(value)); }

  std::vector<std::vector<Value>> open_{1};
};

}  // namespace

void unsupported(std::string_view what) { throw Unsupported("the chat template has {}, which is not supported", what); }

void fail_on(std::string_view what) { throw InputError("the chat template fails on {}", what); }

Text Text::part(Stretch stretch) const {
  return {bytes.substr(stretch.begin, stretch.end - stretch.begin), marks_within(quotes, stretch),
          marks_within(generated, stretch)};
}

Text Text::rewritten(const std::function<std::string(std::string_view)>& change) const {
  const std::string_view all = bytes;
  Text changed;
  std::size_t done = 0;
  for (const Quote& quote : quotes) {
    changed.append(change(all.substr(done, quote.begin - done)));
    const std::size_t begin = changed.bytes.size();
    changed.append(change(all.substr(quote.begin, quote.end - quote.begin)));
    changed.quotes.push_back({{begin, changed.bytes.size()}, quote.source});
    done = quote.end;
  }
  changed.append(change(all.substr(done)));
  return changed;
}

void Text::append(std::string_view own) {
  if (bytes.size() + own.size() > longest_text_bytes) unsupported("a text of more than 256 MiB");
  bytes += own;
}

void Text::append(const Text& other) {
  const std::size_t before = bytes.size();
  append(other.bytes);
  for (const Quote& quote : other.quotes) {
    if (quotes.empty() || quotes.back().end != before + quote.begin || quotes.back().source != quote.source) {
      quotes.push_back({{before + quote.begin, 0}, quote.source});
    }
    quotes.back().end = before + quote.end;
  }
  for (const Stretch stretch : other.generated) generated.push_back({before + stretch.begin, before + stretch.end});
  if (quotes.size() + generated.size() > 4 * longest_list) unsupported("a text of so many pieces");
}

const Value& field_of(const Fields& fields, std::string_view name) {
  static const Value undefined;
  // Of a name that JSON gives twice, the last counts.
  for (const Field& field : std::views::reverse(fields)) {
    if (field.key.is(Kind::text) && field.name() == name) return field.value;
  }
  return undefined;
}

const Value& Value::operator[](std::string_view name) const {
  static const Fields no_fields;
  return field_of(fields ? *fields : no_fields, name);
}

void put(Fields& fields, std::string_view name, Value value) {
  const auto found = std::ranges::find(fields, name, &Field::name);
  if (found != fields.end()) {
    found->value = std::move(value);
  } else {
    fields.push_back({text_value(std::string(name)), std::move(value)});
  }
}

Value none() { return {.kind = Kind::none}; }
Value boolean(bool value) { return {.kind = Kind::boolean, .number = value ? 1 : 0, .real = value ? 1.0 : 0.0}; }
Value integer(std::int64_t value) {
  return {.kind = Kind::integer, .number = value, .real = static_cast<double>(value)};
}
Value real(double value) { return {.kind = Kind::real, .real = value}; }

Value text_value(Text text) {
  const auto weight = static_cast<std::int64_t>((text.bytes.size() / bytes_per_weight) + (8 * text.quotes.size()));
  return {.kind = Kind::text, .weight = weight, .text = std::make_shared<const Text>(std::move(text))};
}

Value text_value(std::string bytes) { return text_value(Text{std::move(bytes)}); }

Value list(std::vector<Value> items, Value::Flavour flavour) {
  if (items.size() > longest_list) unsupported("so long a list");
  Value value{.kind = Kind::list, .flavour = flavour};
  for (const Value& item : items) nest(value, item);
  value.items = std::make_shared<const std::vector<Value>>(std::move(items));
  return value;
}

Value dict(Fields fields) {
  Value value{.kind = Kind::dict};
  for (const Field& field : fields) {
    nest(value, field.key);
    nest(value, field.value);
  }
  value.fields = std::make_shared<Fields>(std::move(fields));
  return value;
}

bool is_true(const Value& value) {
  if (value.is(Kind::text)) return !value.text->bytes.empty();
  if (value.is(Kind::list)) return !value.items->empty() || value.flavour == Value::Flavour::generator;
  if (value.is(Kind::dict)) return !value.fields->empty();
  return value.is_number() ? value.real != 0 : !value.is_missing();
}

bool are_equal(const Value& a, const Value& b) {
  if (a.is_number() && b.is_number()) {
    return a.is(Kind::real) || b.is(Kind::real) ? a.real == b.real : a.number == b.number;
  }
  if (a.kind != b.kind) return false;
  if (a.is(Kind::text)) return a.text->bytes == b.text->bytes;
  if (a.is(Kind::list)) {
    return a.flavour == b.flavour && (a.items == b.items || std::ranges::equal(*a.items, *b.items, are_equal));
  }
  if (!a.is(Kind::dict) || a.fields == b.fields) return a.fields == b.fields;
  if (a.fields->size() != b.fields->size()) return false;
  const auto sorted = [](const Fields& fields) {
    std::vector<const Field*> all;
    for (const Field& field : fields) all.push_back(&field);
    std::ranges::sort(all, {}, [](const Field* field) { return std::pair(field->name(), field->key.number); });
    return all;
  };
  return std::ranges::equal(sorted(*a.fields), sorted(*b.fields), [](const Field* x, const Field* y) {
    return are_equal(x->key, y->key) && are_equal(x->value, y->value);
  });
}

Value from_json(std::string_view json, std::string_view where) {
  constexpr std::int64_t most_values = 1'000'000;
  ValueBuilder builder;
  visit_json(json, where, most_values, builder);
  return builder.result();
}

std::string_view json_type_of(const Value& value) {
  if (value.is_missing()) return "null";
  if (value.is(Kind::boolean)) return "boolean";
  if (value.is_number()) return "number";
  if (value.is(Kind::text)) return "string";
  return value.is(Kind::list) ? "array" : "object";
}

}  // namespace zt::data::jinja
