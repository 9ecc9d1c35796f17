#include "data/files/records.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

#include "data/tokenizer/unicode.hpp"
#include "support/error.hpp"
#include "support/json.hpp"
#include "support/text.hpp"

namespace zt::data {
namespace {

constexpr std::string_view known_shapes =
    R"(give "text"; "prompt" and "completion"; "messages"; "conversations"; or "instruction" and "output")";

/// Tables that were exported from columns have null where a row lacks a field, or NaN if they come from pandas.
const Json* member(const Json& object, const char* key) {
  const auto found = object.find(key);
  if (found == object.end() || found->is_null()) return nullptr;
  return found->is_number_float() && std::isnan(found->get<double>()) ? nullptr : &*found;
}

const std::string& text_of(const Json* value, const char* key, std::string_view where) {
  if (value == nullptr || !value->is_string()) {
    throw InputError("{}: \"{}\" is {}, and must be a string; mend or remove the line", where, key,
                     value == nullptr ? "missing" : fmt::format("a JSON {}", value->type_name()));
  }
  return value->get_ref<const std::string&>();
}

const std::string& text_at(const Json& object, const char* key, std::string_view where) {
  return text_of(member(object, key), key, where);
}

std::string optional_text_at(const Json& object, const char* key, std::string_view where) {
  return member(object, key) == nullptr ? "" : text_at(object, key, where);
}

const Json::array_t& list_of(const Json* value, const char* key, std::string_view where) {
  if (value == nullptr || !value->is_array())
    throw InputError("{}: \"{}\" must be a list; mend or remove the line", where, key);
  return value->get_ref<const Json::array_t&>();
}

void refuse_tools(const Json& object, std::string_view where) {
  for (const char* key : {"tools", "functions", "tool_calls", "function_call"}) {
    const Json* value = member(object, key);
    if (value == nullptr || value->empty()) continue;
    if (value->is_string() && (text_of(value, key, where).empty() || text_of(value, key, where) == "[]")) continue;
    throw InputError("{}: tool calls are not supported (\"{}\"); remove the line, or write the calls into the content",
                     where, key);
  }
}

std::string parse_role(const std::string& name, std::string_view where) {
  if (name == "system" || name == "user" || name == "assistant") return name;
  if (name == "human") return "user";
  if (name == "gpt") return "assistant";
  const bool of_tools = name == "tool" || name == "function" || name == "function_call" || name == "observation";
  throw InputError("{}: {} {}; use system, user (or human) and assistant (or gpt), or remove the line", where,
                   of_tools ? "tool calls are not supported: role" : "unknown role", excerpt(name));
}

std::string parse_content(const Json& turn, const char* key, std::string_view where) {
  const Json* content = member(turn, key);
  if (content == nullptr || !content->is_array()) return text_of(content, key, where);
  std::string joined;
  for (const Json& part : list_of(content, key, where)) {
    if (const std::string& type = text_at(part, "type", where); type != "text") {
      throw InputError("{}: content of type {} is not supported, only text; remove it", where, excerpt(type));
    }
    joined += text_at(part, "text", where);
  }
  return joined;
}

ChatMessage parse_message(const Json& turn, std::string_view where) {
  refuse_tools(turn, where);
  const bool share_gpt = member(turn, "from") != nullptr;
  ChatMessage message;
  message.role = parse_role(text_at(turn, share_gpt ? "from" : "role", where), where);
  message.content = parse_content(turn, share_gpt ? "value" : "content", where);
  if (member(turn, "reasoning_content") != nullptr) message.reasoning = text_at(turn, "reasoning_content", where);
  if (const Json* weight = member(turn, "weight")) {
    const double value = weight->is_number() ? weight->get<double>() : -1;
    if (value != 0 && value != 1) throw InputError("{}: a message's \"weight\" must be 0 or 1; mend the line", where);
    message.trained = value == 1;
  }
  return message;
}

void append_messages(const Json& object, const char* key, std::string_view where, std::vector<ChatMessage>& messages) {
  const Json::array_t& turns = list_of(member(object, key), key, where);
  if (turns.empty()) throw InputError("{}: \"{}\" is empty; remove the line", where, key);
  for (const Json& turn : turns) messages.push_back(parse_message(turn, where));
}

void prepend_system(const Json& object, std::string_view where, std::vector<ChatMessage>& messages) {
  const std::string system = optional_text_at(object, "system", where);
  if (system.empty() || (!messages.empty() && messages.front().role == "system")) return;
  messages.insert(messages.begin(), {"system", system});
}

Conversation parse_conversation(const Json& object, const char* key, std::string_view where) {
  Conversation conversation;
  append_messages(object, key, where, conversation.messages);
  prepend_system(object, where, conversation.messages);
  return conversation;
}

Record parse_completion(const Json& object, std::string_view where) {
  if (!member(object, "prompt")->is_array()) {
    return Completion{text_at(object, "prompt", where), text_at(object, "completion", where)};
  }
  Conversation conversation = parse_conversation(object, "prompt", where);
  for (ChatMessage& message : conversation.messages) message.trained = false;
  append_messages(object, "completion", where, conversation.messages);
  return conversation;
}

Instruction parse_instruction(const Json& object, std::string_view where) {
  Instruction record;
  record.instruction = text_at(object, "instruction", where);
  record.input = optional_text_at(object, "input", where);
  record.output = text_at(object, "output", where);
  if (const Json* history = member(object, "history")) {
    for (const Json& round : list_of(history, "history", where)) {
      const Json::array_t& pair = list_of(&round, "history", where);
      if (pair.size() != 2)
        throw InputError("{}: \"history\" must hold [question, answer] pairs; mend the line", where);
      record.earlier.push_back({"user", text_of(&pair.front(), "history", where)});
      record.earlier.push_back({"assistant", text_of(&pair.back(), "history", where)});
    }
  }
  prepend_system(object, where, record.earlier);
  return record;
}

[[noreturn]] void fail_on_shape(const Json& object, std::string_view where) {
  constexpr std::size_t longest_list = 200;
  std::string keys;
  for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) {
    if (!value.is_null() && keys.size() < longest_list) keys += (keys.empty() ? "" : ", ") + excerpt(key);
  }
  throw InputError("{}: its fields ({}) are not a known shape; {}", where, keys.empty() ? "none" : keys, known_shapes);
}

/// The parser counts lines from this one, and its advice is for whole files.
Json parse_line(std::string_view line, std::string_view where) {
  try {
    constexpr std::int64_t most_values = 1'000'000;
    return parse_json(line, where, most_values);
  } catch (const InputError& error) {
    const std::string_view text = error.what();
    throw InputError("{}; each line must be one JSON object in UTF-8, so mend or remove this one",
                     replace_all(text.substr(0, text.rfind("; ")), " at line 1, column ", " at column "));
  }
}

}  // namespace

Record parse_record(std::string_view line, std::string_view where) {
  const Json object = parse_line(line, where);
  if (!object.is_object()) {
    throw InputError("{}: it is a JSON {}, not an object; {}", where, object.type_name(), known_shapes);
  }
  const auto has = [&](const char* key) { return member(object, key) != nullptr; };
  for (const char* key : {"messages", "conversations"}) {
    if (!has(key)) continue;
    refuse_tools(object, where);
    return parse_conversation(object, key, where);
  }
  if (has("prompt") && has("completion")) {
    refuse_tools(object, where);
    return parse_completion(object, where);
  }
  if (has("instruction") && has("output")) return parse_instruction(object, where);
  if (has("text")) return Document{text_at(object, "text", where)};
  fail_on_shape(object, where);
}

void fail_on_long_line(std::string_view file, std::int64_t line) {
  throw InputError("{}:{}: the line is longer than the limit of {}; split it, or save its text as a .txt file", file,
                   line, format_bytes(jsonl_line_limit_bytes));
}

}  // namespace zt::data
