#include "config/field.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "support/files.hpp"
#include "support/text.hpp"

namespace zt::schema {
namespace {

using Kind = Datum::Kind;

/// Above this, a limit only keeps arithmetic from overflowing, and is shown in powers of ten.
constexpr double long_limit = 1e6;

std::string limit_text(double limit) {
  if (limit < long_limit) return fmt::format("{}", limit);
  std::string text = fmt::format("{:.3g}", limit);
  const std::size_t sign = text.find('+');
  return text.erase(sign, text[sign + 1] == '0' ? 2 : 1);
}

std::string range_text(Interval interval) {
  if (!interval.without_low && !interval.without_high) {
    return fmt::format("from {} to {}", limit_text(interval.low), limit_text(interval.high));
  }
  return fmt::format("{} {} and {} {}", interval.without_low ? "above" : "at least", limit_text(interval.low),
                     interval.without_high ? "below" : "at most", limit_text(interval.high));
}

std::string number_schema(Interval interval) {
  return fmt::format(R"({{"type": "number", "{}": {}, "{}": {}}})",
                     interval.without_low ? "exclusiveMinimum" : "minimum", interval.low,
                     interval.without_high ? "exclusiveMaximum" : "maximum", interval.high);
}

std::optional<double> number_within(const Datum& value, Interval interval) {
  const std::optional<double> number = as_number(value);
  if (!number || *number < interval.low || *number > interval.high) return std::nullopt;
  if (interval.without_low && *number == interval.low) return std::nullopt;
  if (interval.without_high && *number == interval.high) return std::nullopt;
  return number;
}

Field whole_field(std::int64_t low, std::int64_t high, std::function<Datum()> write,
                  std::function<void(std::int64_t)> set) {
  return {.expects = "a whole number " + range_text({static_cast<double>(low), static_cast<double>(high)}),
          .json = fmt::format(R"({{"type": "integer", "minimum": {}, "maximum": {}}})", low, high),
          .read =
              [low, high, set = std::move(set)](const Datum& value, const fs::path&) {
                const std::optional<std::int64_t> number = as_whole(value);
                if (!number || *number < low || *number > high) return false;
                set(*number);
                return true;
              },
          .write = std::move(write)};
}

Field real_field(Interval interval, std::function<Datum()> write, std::function<void(double)> set) {
  return {.expects = "a number " + range_text(interval),
          .json = number_schema(interval),
          .read =
              [interval, set = std::move(set)](const Datum& value, const fs::path&) {
                const std::optional<double> number = number_within(value, interval);
                if (number) set(*number);
                return number.has_value();
              },
          .write = std::move(write)};
}

bool is_word(const Datum& value) {
  return value.is(Kind::text) && !value.text.empty() && value.text.find('\0') == std::string::npos;
}

Datum text_unless_empty(const std::string& text) { return text.empty() ? Datum{} : Datum::of_text(text); }

Field text_field(std::string expects, std::function<Datum()> write,
                 std::function<void(const std::string&, const fs::path&)> set) {
  return {.expects = std::move(expects),
          .json = R"({"type": "string", "minLength": 1})",
          .shape = Shape::text,
          .read =
              [set = std::move(set)](const Datum& value, const fs::path& folder) {
                if (is_word(value)) set(value.text, folder);
                return is_word(value);
              },
          .write = std::move(write)};
}

/// A lone value is a list of one.
std::vector<Datum> items_of(const Datum& value) { return value.is(Kind::list) ? value.items : std::vector{value}; }

/// Links are followed only before a "..", where leaving them would name another folder. Elsewhere they stay: in a
/// Hugging Face cache they lead to files without a name.
std::string absolute_path(const std::string& typed, const fs::path& folder) {
  const std::optional<std::string> home = environment_variable("HOME");
  const fs::path joined = home && typed.starts_with("~/") ? fs::path(*home) / typed.substr(2) : folder / typed;
  fs::path result;
  for (const fs::path& part : joined) {
    if (part == "..") {
      std::error_code missing;
      const fs::path resolved = fs::canonical(result, missing);
      result = (missing ? result : resolved).parent_path();
    } else if (!part.empty() && part != ".") {
      result /= part;
    }
  }
  return result.string();
}

std::string plain_spelling(std::string_view text) {
  std::string lowered = lower_case(text);
  std::ranges::replace(lowered, '-', '_');
  return lowered;
}

std::optional<DataSource> source_of(const Datum& value, const fs::path& folder, bool may_weigh) {
  if (is_word(value)) return DataSource{.path = absolute_path(value.text, folder)};
  const Datum* name = value.find("path");
  const Datum* weight = may_weigh ? value.find("weight") : nullptr;
  if (name == nullptr || !is_word(*name) || value.items.size() != (weight != nullptr ? 2U : 1U)) return std::nullopt;
  DataSource source{.path = absolute_path(name->text, folder)};
  if (weight == nullptr) return source;
  source.weight = number_within(*weight, {.low = 0, .high = 1e18, .without_low = true});
  return source.weight ? std::optional(source) : std::nullopt;
}

Datum datum_of(const DataSource& source) {
  if (!source.weight) return Datum::of_text(source.path);
  Datum table = Datum::of_table();
  table.put("path", Datum::of_text(source.path));
  table.put("weight", Datum::of_number(*source.weight));
  return table;
}

}  // namespace

std::optional<double> as_number(const Datum& value) {
  double number = value.number;
  if (value.is(Kind::text)) {
    const char* end = value.text.data() + value.text.size();
    const auto parsed = std::from_chars(value.text.data(), end, number);
    if (parsed.ec != std::errc{} || parsed.ptr != end) return std::nullopt;
  } else if (!value.is_numeric()) {
    return std::nullopt;
  }
  return std::isfinite(number) ? std::optional(number) : std::nullopt;
}

std::optional<std::int64_t> as_whole(const Datum& value) {
  if (value.is(Kind::integer)) return value.integer;
  const std::optional<double> number = as_number(value);
  // Past 2^53 a double no longer says which whole number was meant.
  if (!number || std::abs(*number) >= 0x1p53 || *number != std::floor(*number)) return std::nullopt;
  return static_cast<std::int64_t>(*number);
}

std::optional<bool> as_flag(const Datum& value) {
  if (value.is(Kind::boolean)) return value.boolean;
  const std::string text = lower_case(value.text);
  return text == "true" || text == "false" ? std::optional(text == "true") : std::nullopt;
}

bool is_hub_id(std::string_view name) {
  constexpr std::string_view letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  return !name.empty() && letters.find(name.front()) != std::string_view::npos && !name.ends_with('/') &&
         name.find_first_not_of(std::string(letters) + "-./") == std::string_view::npos &&
         std::ranges::count(name, '/') <= 1 && name.find("..") == std::string_view::npos;
}

Field flag(bool& member) {
  return {.expects = "true or false",
          .json = R"({"type": "boolean"})",
          .read =
              [&member](const Datum& value, const fs::path&) {
                member = as_flag(value).value_or(member);
                return as_flag(value).has_value();
              },
          .write = [&member] { return Datum::of_boolean(member); }};
}

Field whole(int& member, int low, int high) {
  return whole_field(
      low, high, [&member] { return Datum::of_integer(member); },
      [&member](std::int64_t value) { member = static_cast<int>(value); });
}

Field whole(std::int64_t& member, std::int64_t low, std::int64_t high) {
  return whole_field(
      low, high, [&member] { return Datum::of_integer(member); }, [&member](std::int64_t value) { member = value; });
}

Field whole(std::optional<std::int64_t>& member, std::int64_t low, std::int64_t high) {
  return whole_field(
      low, high, [&member] { return member ? Datum::of_integer(*member) : Datum{}; },
      [&member](std::int64_t value) { member = value; });
}

Field size(std::int64_t& member, std::int64_t high) {
  Field field = whole(member, 1, high);
  field.write = [&member] { return member > 0 ? Datum::of_integer(member) : Datum{}; };
  return field;
}

Field real(double& member, Interval interval) {
  return real_field(
      interval, [&member] { return Datum::of_number(member); }, [&member](double value) { member = value; });
}

Field real(std::optional<double>& member, Interval interval) {
  return real_field(
      interval, [&member] { return member ? Datum::of_number(*member) : Datum{}; },
      [&member](double value) { member = value; });
}

Field real_pair(std::array<double, 2>& member, Interval interval) {
  return {.expects = "a list of two numbers, each " + range_text(interval),
          .json = R"({"type": "array", "minItems": 2, "maxItems": 2, "items": )" + number_schema(interval) + "}",
          .shape = Shape::list,
          .read =
              [&member, interval](const Datum& value, const fs::path&) {
                if (!value.is(Kind::list) || value.items.size() != 2) return false;
                const std::optional<double> first = number_within(value.items[0], interval);
                const std::optional<double> second = number_within(value.items[1], interval);
                if (first && second) member = {*first, *second};
                return first && second;
              },
          .write = [&member] { return Datum::of_list({Datum::of_number(member[0]), Datum::of_number(member[1])}); }};
}

Field word(std::string& member) {
  return text_field(
      "a name in quotes", [&member] { return text_unless_empty(member); },
      [&member](const std::string& text, const fs::path&) { member = lower_case(text); });
}

Field words(std::vector<std::string>& member, bool may_be_empty) {
  return {.expects = may_be_empty ? "a list of names in quotes" : "a list of one or more names in quotes",
          .json = R"({"type": ["array", "string"], "items": {"type": "string"}})",
          .shape = Shape::list,
          .read =
              [&member, may_be_empty](const Datum& value, const fs::path&) {
                const std::vector<Datum> items = items_of(value);
                if (!std::ranges::all_of(items, is_word) || (items.empty() && !may_be_empty)) return false;
                member.clear();
                for (const Datum& item : items) member.push_back(item.text);
                return true;
              },
          .write = [&member] { return Datum::of_texts(member); }};
}

Field path(fs::path& member) {
  return text_field(
      "a path in quotes", [&member] { return text_unless_empty(member.string()); },
      [&member](const std::string& text, const fs::path& folder) { member = absolute_path(text, folder); });
}

Field one_of(std::vector<std::string> names, std::function<int()> get, std::function<void(int)> set) {
  return {.expects = fmt::format("one of \"{}\"", fmt::join(names, "\", \"")),
          .json = R"({"enum": )" + json_text(Datum::of_texts(names)) + "}",
          .shape = Shape::text,
          .choices = names,
          .read =
              [names, set = std::move(set)](const Datum& value, const fs::path&) {
                const auto found = std::ranges::find(names, plain_spelling(value.text), plain_spelling);
                if (found != names.end()) set(static_cast<int>(found - names.begin()));
                return found != names.end();
              },
          .write = [names, get = std::move(get)] { return get() < 0 ? Datum{} : Datum::of_text(names.at(get())); }};
}

Field dtype(DType& member) {
  Field field = choice(member, {"fp32", "bf16", "fp16"});
  field.read = [read = field.read](const Datum& value, const fs::path& folder) {
    std::string name = lower_case(value.text);
    if (name.starts_with("torch.")) name.erase(0, name.find('.') + 1);
    if (name == "float32" || name == "f32" || name == "float") name = "fp32";
    if (name == "bfloat16") name = "bf16";
    if (name == "float16" || name == "f16" || name == "half") name = "fp16";
    return read(Datum::of_text(name), folder);
  };
  return field;
}

Field model_source(std::string& member) {
  return text_field(
      "a folder or a hub id, in quotes", [&member] { return text_unless_empty(member); },
      [&member](const std::string& text, const fs::path& folder) {
        std::error_code unreadable;
        member = is_hub_id(text) && !fs::exists(folder / text, unreadable) ? text : absolute_path(text, folder);
      });
}

Field tokenizer_source(std::string& member, const std::string& model_from) {
  return text_field(
      R"("bytes", or a folder or a tokenizer.json in quotes)",
      [&member, &model_from] { return text_unless_empty(member.empty() && model_from.empty() ? "bytes" : member); },
      [&member](const std::string& text, const fs::path& folder) {
        member = lower_case(text) == "bytes" ? "bytes" : absolute_path(text, folder);
      });
}

Field data_sources(std::vector<DataSource>& member, bool for_training) {
  constexpr std::string_view weighted = R"({"type": ["array", "string"], "minItems": 1, "items": {
      "type": ["string", "object"], "required": ["path"], "additionalProperties": false,
      "properties": {"path": {"type": "string"}, "weight": {"type": "number", "exclusiveMinimum": 0}}}})";
  constexpr std::string_view plain = R"({"type": ["array", "string"], "items": {"type": "string"}})";
  return {.expects = for_training ? R"(one or more files or globs, each as "PATH" or as { path = "PATH", weight = W })"
                                    " with W above 0"
                                  : "a list of files or globs in quotes, without weights",
          .json = std::string(for_training ? weighted : plain),
          .shape = Shape::list,
          .read =
              [&member, for_training](const Datum& value, const fs::path& folder) {
                std::vector<DataSource> sources;
                for (const Datum& item : items_of(value)) {
                  std::optional<DataSource> source = source_of(item, folder, for_training);
                  if (!source) return false;
                  sources.push_back(std::move(*source));
                }
                if (for_training && sources.empty()) return false;
                member = std::move(sources);
                return true;
              },
          .write =
              [&member, for_training] {
                Datum list = Datum::of_list();
                for (const DataSource& source : member) list.items.push_back(datum_of(source));
                return for_training && member.empty() ? Datum{} : list;
              }};
}

Field partition(PipelineConfig& member) {
  constexpr std::int64_t most_blocks = 100'000;
  const Field named = choice(member.partition, {"balanced", "parameters", "uniform"});
  return {
      .expects = named.expects + ", or a list of block counts",
      .json = R"({"anyOf": [)" + named.json + R"(, {"type": "array", "items": {"type": "integer", "minimum": 0}}]})",
      .shape = Shape::list,
      .choices = named.choices,
      .read =
          [&member, read = named.read](const Datum& value, const fs::path& folder) {
            if (!value.is(Kind::list)) return read(value, folder);
            std::vector<int> counts;
            for (const Datum& item : value.items) {
              const std::int64_t count = as_whole(item).value_or(-1);
              if (count < 0 || count > most_blocks) return false;
              counts.push_back(static_cast<int>(count));
            }
            member.partition = Partition::listed;
            member.blocks_per_stage = std::move(counts);
            return true;
          },
      .write =
          [&member, write = named.write] {
            if (member.partition != Partition::listed) return write();
            Datum list = Datum::of_list();
            for (const int count : member.blocks_per_stage) list.items.push_back(Datum::of_integer(count));
            return list;
          }};
}

Field column(std::map<std::string, std::string>& member, const std::string& ours) {
  return text_field(
      "a field's name in quotes",
      [&member, ours] { return member.contains(ours) ? Datum::of_text(member.at(ours)) : Datum{}; },
      [&member, ours](const std::string& text, const fs::path&) { member[ours] = text; });
}

Field role_text(std::map<std::string, RoleFormat>& member, const std::string& role, std::string RoleFormat::* part) {
  return {.expects = "text in quotes",
          .json = R"({"type": "string"})",
          .shape = Shape::text,
          .read =
              [&member, role, part](const Datum& value, const fs::path&) {
                if (value.is(Kind::text)) member[role].*part = value.text;
                return value.is(Kind::text);
              },
          .write = [&member, role,
                    part] { return member.contains(role) ? Datum::of_text(member.at(role).*part) : Datum{}; }};
}

}  // namespace zt::schema
