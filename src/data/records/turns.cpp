// The ways in which data sets write the turns of a conversation.

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "data/records/fields.hpp"
#include "data/tokenizer/unicode.hpp"
#include "support/text.hpp"

namespace zt::data {
namespace {

using jinja::Value;

/// A turn of this role has a call, or a list of calls, as its content.
constexpr std::string_view calling_role = "function_call";

constexpr auto roles = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"system", "system"},
    {"developer", "developer"},
    {"user", "user"},
    {"human", "user"},
    {"assistant", "assistant"},
    {"gpt", "assistant"},
    {"model", "assistant"},
    {"bot", "assistant"},
    {"tool", "tool"},
    {"function", "tool"},
    {"observation", "tool"},
    {"ipython", "tool"},
    {"tool_response", "tool"},
    {"function_response", "tool"},
    {"function_call", calling_role},
    {"tool_call", calling_role},
});

/// Each mark, and the value with which it keeps a turn out of training.
constexpr auto marks = std::to_array<std::pair<std::string_view, bool>>({{"weight", false},
                                                                         {"train", false},
                                                                         {"loss", false},
                                                                         {"training", false},
                                                                         {"trainable", false},
                                                                         {"loss_mask", false},
                                                                         {"masked", true}});

std::string role_named(const std::string& name) {
  const auto* found = std::ranges::find(roles, lower_case(name), &std::pair<std::string_view, std::string_view>::first);
  if (found != roles.end()) return std::string(found->second);
  throw InputError(
      "unknown role {}; use system, developer, user (or human), assistant (or gpt) and tool, or remove the line",
      excerpt(name));
}

bool is_text_type(std::string_view type) { return type == "text" || type == "input_text" || type == "output_text"; }

/// Text parts are joined. Some data sets give an answer's thoughts as a part too.
Value join_parts(const std::vector<Value>& parts, const FieldReader& fields, Turn& turn) {
  std::string joined;
  for (const Value& part : parts) {
    if (part.text) {
      joined += part.text->bytes;
      continue;
    }
    const std::string type = to_text(part["type"]).bytes;
    const bool thinks = type == "thinking" || type == "reasoning";
    const std::string key = thinks && !part[type].is_missing() ? type : "text";
    if ((!thinks && !is_text_type(type)) || !part[key].text) {
      throw InputError("content of type {} is not supported, only text; remove it", excerpt(type));
    }
    (thinks ? turn.reasoning : joined) += part[key].text->bytes;
    if (thinks) turn.reasoning_key = type;
    for (const jinja::Field& field : FieldReader(part, fields.data(), fields.findings(), true).rest()) {
      const auto* mark = std::ranges::find(marks, field.name(), &std::pair<std::string_view, bool>::first);
      if (mark != marks.end() && turn.is_answer() && as_mark(field.value) == mark->second) {
        throw InputError(
            "{} keeps a part of an answer out of training, and only whole turns can be; mark the turn, "
            "or list the field in data.ignore_fields",
            excerpt(field.name()));
      }
      if (field.name() != "type" && field.name() != key)
        fields.findings().note(Finding::unused_field, excerpt(field.name()) + " of a part");
    }
  }
  return jinja::text_value(std::move(joined));
}

/// A tool's result may be any JSON, so a list is taken for parts only if they are of the kinds that messages have.
Value content_of(FieldReader& fields, std::string_view key, Turn& turn) {
  const Value& content = fields.peek(key);
  const bool has_parts = content.items && std::ranges::all_of(*content.items, [](const Value& part) {
                           const std::string type = to_text(part["type"]).bytes;
                           return (is_text_type(type) && part["text"].text) || type.starts_with("image");
                         });
  if (turn.role == "tool" && !content.text && !content.is_missing() && !(has_parts && is_true(content))) {
    return text_value(to_json(fields.take(key)));
  }
  return content.items ? join_parts(*fields.take(key).items, fields, turn) : jinja::text_value(fields.take_text(key));
}

void append_calls(const Value& given, std::vector<ToolCall>& calls, Findings& findings) {
  const Value all = unpacked(given);
  for (const Value& item : all.items ? *all.items : std::vector{all}) {
    const Value call = unpacked(item);
    const Value function = call["function"].is_missing() ? call : unpacked(call["function"]);
    if (!function["name"].text) {
      throw InputError(R"(a tool call must be JSON with a "name" and "arguments"; mend or remove the line)");
    }
    ToolCall& made = calls.emplace_back();
    for (const jinja::Field& field : *call.fields) {
      const bool of_function = field.name() == "name" || field.name() == "arguments" || field.name() == "parameters";
      if (!field.value.is_missing() && field.name() != "function" && !of_function) made.around.push_back(field);
    }
    for (const jinja::Field& field : *function.fields) {
      if (field.name() == "name" || field.name() == "arguments") made.function.push_back(field);
    }
    Value arguments = function[function["arguments"].is_missing() ? "parameters" : "arguments"];
    if (arguments.text && !is_true(arguments)) arguments = jinja::text_value("{}");
    if (unpacked(arguments).text) findings.note(Finding::broken_arguments);
    put(made.function, "arguments", arguments);
  }
}

void read_marks(FieldReader& fields, Turn& turn) {
  for (const auto& [name, keeps_out] : marks) {
    if (!fields.has(name)) continue;
    const std::optional<bool> mark = as_mark(fields.take(name));
    if (!mark) throw InputError("a message's {} must be 0 or 1, or false or true; mend the line", excerpt(name));
    if (*mark == keeps_out) turn.trained = false;
    if (*mark == keeps_out && turn.is_answer() && name != "weight") fields.findings().corrected = true;
    if (*mark != keeps_out && !turn.is_answer() && name != "weight") {
      fields.findings().note(Finding::unused_field, excerpt(name) + " of a turn that is no answer");
    }
  }
}

void read_extras(FieldReader& fields, Turn& turn) {
  for (const std::string_view key : reasoning_keys) {
    if (!fields.peek(key).text || (!turn.reasoning.empty() && fields.peek(key).text->bytes != turn.reasoning)) continue;
    const bool is_first = turn.reasoning.empty();
    turn.reasoning = fields.take_text(key);
    if (is_first) turn.reasoning_key = key;
    if (!turn.reasoning.empty() && key != reasoning_keys.front()) fields.findings().corrected = true;
  }
  read_marks(fields, turn);
  turn.others = fields.rest();
}

[[noreturn]] void fail_on_turn(const Value& object) {
  std::vector<std::string> names;
  for (const jinja::Field& field : *object.fields) {
    if (field.value.text && names.size() < 8) names.push_back(excerpt(field.name()));
  }
  const std::string listed = fmt::format("{}", fmt::join(names, ", "));
  names.resize(std::max<std::size_t>(names.size(), 2), "\"...\"");
  throw InputError(
      R"(a turn has no "role", only ({}); name its fields, as in: data.columns = {{ role = {}, content = {} }})",
      listed, names[0], names[1]);
}

/// A question and its answer in one object.
void append_pair(const Value& object, FieldReader& fields, std::vector<Turn>& turns) {
  const auto question = fields.first_of({"human", "user", "input", "question"});
  const auto answer = fields.first_of({"assistant", "gpt", "bot", "output", "answer"});
  if (!question || !answer) fail_on_turn(object);
  if (const std::string system = fields.take_text_if_any("system"); !system.empty())
    turns.push_back(turn_of("system", system));
  turns.push_back(turn_of("user", fields.take_text(*question)));
  turns.push_back(turn_of("assistant", fields.take_text(*answer)));
  read_extras(fields, turns.back());
}

void append_turn(const Value& object, const FieldReader& record, std::vector<Turn>& turns) {
  if (!object.fields) {
    throw InputError(R"(a turn is a JSON {}, and must be an object with "role" and "content"; mend or remove the line)",
                     json_type_of(object));
  }
  FieldReader fields(object, record.data(), record.findings(), true);
  const auto speaker = fields.first_of({"from", "role"});
  if (!speaker) return append_pair(object, fields, turns);
  Turn turn{.role = role_named(fields.take_text(*speaker))};
  const std::string_view key =
      fields.first_of({*speaker == "from" ? "value" : "content", "content", "value", "text"}).value_or("content");
  const bool only_calls = turn.role == calling_role;
  if (only_calls) {
    append_calls(fields.take(key), turn.calls, fields.findings());
    turn.role = "assistant";
    turn.content = jinja::text_value("");
  }
  for (const std::string_view name : {"tool_calls", "function_call"}) {
    if (holds_something(fields.peek(name))) append_calls(fields.take(name), turn.calls, fields.findings());
  }
  if (!turn.calls.empty() && !turn.is_answer())
    throw InputError("a {} turn has tool calls; only the assistant may", turn.role);
  if (!only_calls) turn.content = turn.calls.empty() || fields.has(key) ? content_of(fields, key, turn) : object[key];
  if (turn.content.is_number()) turn.content = jinja::none();
  read_extras(fields, turn);
  // Calls that follow an answer's words, or each other, are one turn to every template.
  if (only_calls && !turns.empty() && turns.back().is_answer() && turns.back().trained == turn.trained &&
      turn.reasoning.empty()) {
    turns.back().calls.insert(turns.back().calls.end(), turn.calls.begin(), turn.calls.end());
  } else {
    turns.push_back(std::move(turn));
  }
}

}  // namespace

void append_turns(FieldReader& record, std::string_view field, std::vector<Turn>& turns) {
  const bool is_one_answer = record.data().pairs && record.peek(field).fields;
  const std::vector<Value> listed = is_one_answer ? std::vector{record.take(field)} : record.take_list(field);
  if (listed.empty()) throw InputError("{} is empty; remove the line", excerpt(record.name_of(field)));
  for (const Value& item : listed) append_turn(unpacked(item), record, turns);
}

}  // namespace zt::data
