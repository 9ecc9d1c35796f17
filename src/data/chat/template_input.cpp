#include "data/chat/template_input.hpp"

#include <algorithm>

#include "data/tokenizer/unicode.hpp"

namespace zt::data {
namespace {

using namespace jinja;
using Kind = Value::Kind;
using Part = Origin::Part;

/// The letters of a message that must reach the text. A template may take apart, and write again, a tag that it knows.
std::int64_t letters_to_keep(std::string_view text, std::string_view source) {
  constexpr std::size_t longest_tag = 40;
  constexpr int most_tags = 64;
  std::int64_t letters = count_letters(text);
  int tags = 0;
  for (std::size_t at = text.find('<'); at != std::string_view::npos && tags < most_tags; at = text.find('<', at + 1)) {
    std::string_view tag = text.substr(at, longest_tag);
    tag = tag.substr(0, tag.find('>') + 1);
    tags += tag.empty() ? 0 : 1;
    if (!tag.empty() && source.find(tag) != std::string_view::npos) letters -= count_letters(tag);
  }
  return letters;
}

Value parsed_or_kept(const Value& text) {
  try {
    return from_json(text.text->bytes, "");
  } catch (const InputError&) {
    return text;
  }
}

class InputMaker {
 public:
  InputMaker(const Habits& habits, Mending mending, std::string_view source)
      : habits_(&habits), mending_(mending), source_(source) {}

  TemplateInput make(const Conversation& conversation) {
    for (const Turn& turn : conversation.turns) {
      ++turn_;
      input_.messages.push_back(message_of(turn));
    }
    turn_ = -1;
    std::vector<Value> tools;
    tools.reserve(conversation.tools.size());
    for (const Value& tool : conversation.tools) {
      tools.push_back(marked(mending_ == Mending::none ? tool : wrapped_tool(tool), Part::tool));
    }
    put(input_.variables, "tools", tools.empty() ? none() : list(std::move(tools)));
    put(input_.variables, "documents", none());
    for (const Field& field : conversation.variables) {
      const bool is_data = field.name() == "documents";
      input_.variables.push_back({field.key, is_data ? marked(field.value, Part::other, "documents") : field.value});
    }
    return std::move(input_);
  }

 private:
  Value quoted(const Value& value) {
    if (value.text) {
      const std::string& bytes = value.text->bytes;
      if (count_letters(bytes) > 0) input_.origins.back().least_letters = 1;
      return bytes.empty() ? value : text_value(Text{bytes, {{{0, bytes.size()}, input_.origins.size() - 1}}});
    }
    if (value.items) {
      std::vector<Value> items;
      for (const Value& item : *value.items) items.push_back(quoted(item));
      return list(std::move(items));
    }
    if (!value.fields) return value;
    Fields fields;
    for (const Field& field : *value.fields) fields.push_back({quoted(field.key), quoted(field.value)});
    return dict(std::move(fields));
  }

  Value marked(const Value& value, Part part, std::string_view name = "") {
    input_.origins.push_back({turn_, part, std::string(name)});
    Value result = quoted(value);
    std::int64_t& least = input_.origins.back().least_letters;
    if (value.text && (part == Part::content || part == Part::reasoning))
      least = letters_to_keep(value.text->bytes, source_);
    if (part == Part::other && name.empty()) least = 0;
    return result;
  }

  Value arguments_of(Value arguments) const {
    if (arguments.is_missing()) arguments = dict({});
    if (mending_ == Mending::argument_texts) return arguments.text ? arguments : text_value(to_json(arguments));
    return arguments.text && !habits_->writes_argument_text ? parsed_or_kept(arguments) : arguments;
  }

  Value call_of(const ToolCall& call) {
    Fields function;
    for (const auto& [key, value] : call.function) {
      const std::string& name = key.text->bytes;
      function.push_back({key, name == "arguments" ? marked(arguments_of(value), Part::arguments)
                                                   : marked(value, name == "name" ? Part::call : Part::other)});
    }
    Fields whole;
    for (const Field& field : call.around) whole.push_back({field.key, marked(field.value, Part::other)});
    if (field_of(whole, "type").is_missing()) put(whole, "type", text_value("function"));
    // Mistral's templates insist on nine letters or digits.
    if (mending_ != Mending::none && field_of(whole, "id").is_missing())
      put(whole, "id", text_value(fmt::format("call{:05}", calls_)));
    ++calls_;
    unanswered_.push_back({field_of(whole, "id"), field_of(call.function, "name")});
    put(whole, "function", dict(std::move(function)));
    return dict(std::move(whole));
  }

  /// A result that does not say which call it answers is taken for that of the first one that has none yet.
  void fill_in_result(Fields& message) {
    if (answered_ == unanswered_.size()) return;
    const auto& [id, name] = unanswered_[answered_++];
    if (field_of(message, "tool_call_id").is_missing()) put(message, "tool_call_id", id);
    if (field_of(message, "name").is_missing()) put(message, "name", marked(name, Part::other));
  }

  Value message_of(const Turn& turn) {
    Fields message;
    put(message, "role", text_value(turn.role == "developer" && !habits_->knows_developer ? "system" : turn.role));
    if (turn.content.is_missing() && mending_ != Mending::none) {
      put(message, "content", text_value(""));
    } else if (!turn.content.is(Kind::undefined)) {
      put(message, "content", marked(turn.content, Part::content));
    }
    if (!turn.reasoning_key.empty()) {
      const std::vector<std::string_view>& known = habits_->reasoning_keys;
      const bool renames = !known.empty() && std::ranges::find(known, turn.reasoning_key) == known.end();
      const std::string_view key = renames ? known.front() : turn.reasoning_key;
      put(message, key, marked(text_value(turn.reasoning), Part::reasoning, key));
    }
    if (turn.is_answer()) answered_ = unanswered_.size();
    std::vector<Value> calls;
    calls.reserve(turn.calls.size());
    for (const ToolCall& call : turn.calls) calls.push_back(call_of(call));
    if (!calls.empty()) put(message, "tool_calls", list(std::move(calls)));
    for (const Field& field : turn.others) {
      const bool only_refers = turn.role == "tool" && (field.name() == "tool_call_id" || field.name() == "name");
      message.push_back({field.key, marked(field.value, Part::other, only_refers ? "" : field.name())});
      if (!only_refers) input_.origins.back().least_letters = 1;
    }
    if (turn.role == "tool" && mending_ != Mending::none) fill_in_result(message);
    return dict(std::move(message));
  }

  const Habits* habits_;
  Mending mending_;
  std::string_view source_;
  TemplateInput input_;
  std::int64_t turn_ = -1;
  std::int64_t calls_ = 0;
  Fields unanswered_;  ///< The id and the name of each call, of which those before `answered_` need no result.
  std::size_t answered_ = 0;
};

}  // namespace

Value wrapped_tool(const Value& tool) {
  if (!tool["function"].is_missing()) return tool;
  Fields wrapping;
  put(wrapping, "type", text_value("function"));
  put(wrapping, "function", tool);
  return dict(std::move(wrapping));
}

std::int64_t count_letters(std::string_view text) {
  std::int64_t letters = 0;
  for (Character next; !text.empty(); text.remove_prefix(next.size)) {
    const auto byte = static_cast<unsigned char>(text.front());
    next = byte < 0x80 ? Character{byte, 1} : first_character(text);
    if (next.code > ' ' && (byte < 0x80 || !is_white_space(next.code))) letters += static_cast<std::int64_t>(next.size);
  }
  return letters;
}

TemplateInput make_template_input(const Conversation& conversation, const Habits& habits, Mending mending,
                                  std::string_view source) {
  return InputMaker(habits, mending, source).make(conversation);
}

}  // namespace zt::data
