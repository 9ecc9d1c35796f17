#include "support/json.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "support/error.hpp"
#include "support/files.hpp"

namespace zt {
namespace {

/// The library takes no number that is not finite, so each passes through it as a string that starts with a NUL.
struct Unbounded {
  std::string_view word;
  double value;

  [[nodiscard]] std::string stand_in() const { return '\0' + std::string(word); }
};
constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr std::array<Unbounded, 3> unbounded{
    {{"NaN", std::numeric_limits<double>::quiet_NaN()}, {"Infinity", infinity}, {"-Infinity", -infinity}}};

template <class Visit>
void for_each_leaf(Json& json, const Visit& visit) {
  if (!json.is_structured()) return visit(json);
  for (Json& item : json) for_each_leaf(item, visit);
}

/// Checks the limits. Returns the text with stand-ins, or nothing if it needs none.
std::string survey(std::string_view text, std::string_view where, std::int64_t most_values) {
  constexpr std::string_view way_out = "check that it is the file you meant";
  std::string mended;
  std::size_t copied = 0;
  std::int64_t values = 0;
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (letter == '\\') ++i;
    } else if (letter == '[' || letter == '{' || letter == ',') {
      if (letter != ',' && ++depth > json_nesting_limit) {
        throw InputError("{}: the JSON nests deeper than the limit of {} levels; {}", where, json_nesting_limit,
                         way_out);
      }
      ++values;
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if (letter == 'N' || letter == 'I' || letter == '-') {
      const auto* number =
          std::ranges::find_if(unbounded, [&](const Unbounded& one) { return text.substr(i).starts_with(one.word); });
      if (number == unbounded.end()) continue;
      mended.append(text.substr(copied, i - copied)).append(json_string(number->stand_in()));
      copied = i + number->word.size();
      i = copied - 1;
      ++values;
    }
    if (values > most_values) {
      throw InputError("{}: the JSON has more than the limit of {} values; {}", where, most_values, way_out);
    }
  }
  return mended.empty() ? mended : mended.append(text.substr(copied));
}

[[noreturn]] void fail_to_parse(const Json::exception& error, std::string_view where) {
  // The library's text is "[its own code] cause; last read: 'any amount of input'".
  std::string_view cause = error.what();
  cause = cause.substr(cause.find("] ") + 2);
  constexpr std::size_t longest_cause = 200;
  cause = cause.substr(0, std::min(cause.find("; last read"), longest_cause));
  throw InputError("{}: not valid JSON ({}); mend it, or fetch the file again", where, cause);
}

/// Passes the library's events on to a visitor.
struct Relay {
  JsonVisitor& visitor;
  std::string_view where;
  bool has_stand_ins;

  template <class... Arguments>
  bool tell(void (JsonVisitor::*event)(Arguments...), std::type_identity_t<Arguments>... arguments) {
    (visitor.*event)(std::move(arguments)...);
    return true;
  }
  bool null() { return tell(&JsonVisitor::null); }
  bool boolean(bool value) { return tell(&JsonVisitor::flag, value); }
  bool number_integer(std::int64_t value) { return tell(&JsonVisitor::whole, value); }
  bool number_unsigned(std::uint64_t value) {
    if (std::in_range<std::int64_t>(value)) return number_integer(static_cast<std::int64_t>(value));
    return tell(&JsonVisitor::number, static_cast<double>(value));
  }
  bool number_float(double value, const std::string& /*spelling*/) { return tell(&JsonVisitor::number, value); }
  bool string(std::string& value) {
    for (const Unbounded& number : unbounded) {
      if (has_stand_ins && value == number.stand_in()) return tell(&JsonVisitor::number, number.value);
    }
    return key(value);
  }
  bool key(std::string& value) { return tell(&JsonVisitor::text, std::move(value)); }
  static bool binary(Json::binary_t& /*bytes*/) { return false; }
  bool start_object(std::size_t /*size*/) { return tell(&JsonVisitor::open); }
  bool start_array(std::size_t /*size*/) { return tell(&JsonVisitor::open); }
  bool end_object() { return tell(&JsonVisitor::close, true); }
  bool end_array() { return tell(&JsonVisitor::close, false); }
  [[nodiscard]] bool parse_error(std::size_t /*byte*/, const std::string& /*last*/,
                                 const Json::exception& error) const {
    fail_to_parse(error, where);
  }
};

}  // namespace

Json parse_json(std::string_view text, std::string_view where, std::int64_t most_values) {
  const std::string mended = survey(text, where, most_values);
  try {
    if (mended.empty()) return Json::parse(text.begin(), text.end());
    Json json = Json::parse(mended);
    for_each_leaf(json, [](Json& leaf) {
      for (const Unbounded& number : unbounded) {
        if (leaf.is_string() && leaf.get_ref<std::string&>() == number.stand_in()) leaf = number.value;
      }
    });
    return json;
  } catch (const Json::exception& error) {
    fail_to_parse(error, where);
  }
}

void visit_json(std::string_view text, std::string_view where, std::int64_t most_values, JsonVisitor& visitor) {
  const std::string mended = survey(text, where, most_values);
  if (!mended.empty()) text = mended;
  Relay relay{visitor, where, !mended.empty()};
  Json::sax_parse(text.begin(), text.end(), &relay);
}

std::string format_json(Json json, int indent) {
  for_each_leaf(json, [](Json& leaf) {
    if (!leaf.is_number_float()) return;
    const auto value = leaf.get<double>();
    for (const Unbounded& number : unbounded) {
      if (std::isnan(value) ? std::isnan(number.value) : value == number.value) leaf = number.stand_in();
    }
  });
  std::string text = json.dump(indent, ' ', false, Json::error_handler_t::replace);
  for (const Unbounded& number : unbounded) {
    const std::string quoted = json_string(number.stand_in());
    for (std::size_t at = text.find(quoted); at != std::string::npos; at = text.find(quoted, at)) {
      text.replace(at, quoted.size(), number.word);
    }
  }
  return text;
}

Json read_json(const std::filesystem::path& path, std::int64_t limit_bytes) {
  return parse_json(read_text(path, limit_bytes), path.string());
}

std::string json_string(std::string_view text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace zt
