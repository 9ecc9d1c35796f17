#include "data/records/columns.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "data/records/fields.hpp"
#include "data/tokenizer/unicode.hpp"
#include "support/json.hpp"
#include "support/text.hpp"

namespace zt::data {
namespace {

using jinja::Value;
using Names = std::vector<std::string>;

constexpr std::size_t most_fields = 64;

/// A record's fields, by what they hold.
struct Survey {
  Names all;
  Names texts;
  Names wholes;
  Names turn_lists;
  Names id_lists;
  Names record_lists;
  bool has_structures = false;  ///< Such as a question's choices, without which its answer may mean nothing.
};

bool is_turn(const Value& item) {
  const Value turn = unpacked(item);
  return turn.fields && std::ranges::any_of(*turn.fields, [](const jinja::Field& field) {
           const std::string name = lower_case(field.name());
           const std::string word = field.value.text ? lower_case(field.value.text->bytes.substr(0, 16)) : "";
           return name == "human" || name == "user" || name == "role" || word == "user" || word == "human" ||
                  word == "system";
         });
}

Survey survey(const Value& object) {
  Survey found;
  for (const auto& [key, given] : *object.fields) {
    const std::string& name = key.text->bytes;
    if (given.is_missing() || found.all.size() == most_fields) continue;
    found.all.push_back(name);
    const Value value = unpacked(given);
    const Value first = value.items && is_true(value) ? value.items->front() : Value{};
    const std::string plain = lower_case(name);
    const bool numbers_rows = plain.empty() || plain == "id" || plain == "uuid" || plain == "index" || plain == "idx" ||
                              plain.ends_with("_id") || plain.starts_with("unnamed");
    found.has_structures |= value.items || value.fields;
    if (is_turn(first)) {
      found.turn_lists.push_back(name);
    } else if (first.is(Value::Kind::integer)) {
      found.id_lists.push_back(name);
    } else if (given.text || given.is(Value::Kind::integer)) {
      if (!numbers_rows) (given.text ? found.texts : found.wholes).push_back(name);
    } else if (first.fields) {
      found.record_lists.push_back(name);
    }
  }
  return found;
}

/// Takes the field with the likeliest of these names out of `fields`. Empty if there is none.
std::string take(Names& fields, std::initializer_list<std::string_view> likely) {
  for (const std::string_view wanted : likely) {
    const auto found = std::ranges::find(fields, wanted, [](const std::string& name) { return lower_case(name); });
    if (found == fields.end()) continue;
    std::string name = *found;
    fields.erase(found);
    return name;
  }
  return "";
}

std::string take_first(Names& fields) {
  std::erase_if(fields, [](const std::string& name) { return lower_case(name) == "rejected"; });
  return fields.empty() ? "" : take(fields, {lower_case(fields.front())});
}

/// Takes the first of `fields` if they are the `wanted` ones and no more. A table without a header has sentences for
/// names.
std::string take_remaining(Names& fields, std::size_t wanted) {
  for (const char* aside : {"rejected", "title", "subject", "topic", "category", "source", "url"})
    take(fields, {aside});
  const bool are_names =
      std::ranges::none_of(fields, [](const std::string& name) { return name.find_first_of("?!.,") < name.size(); });
  return fields.size() == wanted && are_names ? take_first(fields) : "";
}

Columns guess_from_texts(Survey found, bool chats) {
  const std::string system = take(found.texts, {"system", "system_prompt", "system_message"});
  std::string answer =
      take(found.texts, {"output", "completion", "response", "answer", "solution", "chosen", "target", "targets",
                         "reply", "assistant", "generated_solution", "summary", "highlights", "a"});
  if (answer.empty() && !found.has_structures) answer = take(found.wholes, {"answer", "output", "target"});
  std::string question = take(
      found.texts, {"instruction", "prompt", "question", "query", "problem", "input", "inputs", "user", "human", "q"});
  const std::string context = take(found.texts, {"input", "context", "passage"});
  if (question.empty() && answer.empty()) {
    const std::string text =
        take(found.texts, {"text", "content", "body", "document", "article", "story", "code", "sentence"});
    if (!text.empty() || found.texts.size() == 1) return {{"text", text.empty() ? found.texts.front() : text}};
  }
  if (question.empty()) question = context.empty() ? take_remaining(found.texts, answer.empty() ? 2 : 1) : context;
  if (answer.empty() && !found.has_structures) answer = take_remaining(found.texts, 1);
  if (question.empty() || answer.empty()) return {};
  const bool has_context = !context.empty() && context != question;
  const bool is_joined = lower_case(question) == "prompt" && lower_case(answer) == "completion";
  if (is_joined || (!chats && !has_context && system.empty() && lower_case(question) != "instruction")) {
    return {{"prompt", question}, {"completion", answer}};
  }
  Columns columns{{"instruction", question}, {"output", answer}};
  if (has_context) columns["input"] = context;
  if (!system.empty()) columns["system"] = system;
  return columns;
}

}  // namespace

Columns guess_columns(const Value& object, bool chats) {
  Survey found = survey(object);
  Columns columns;
  if (std::ranges::count(found.turn_lists, "prompt") > 0 && std::ranges::count(found.all, "chosen") > 0) {
    columns = {{"completion", "chosen"}};
  } else if (!found.turn_lists.empty()) {
    const std::string name = take(found.turn_lists, {"messages", "conversations", "conversation", "chosen"});
    columns = {{"messages", name.empty() ? take_first(found.turn_lists) : name}};
  } else {
    columns = guess_from_texts(found, chats);
  }
  if (columns.empty() && !found.id_lists.empty()) columns = {{"input_ids", found.id_lists.front()}};
  std::erase_if(columns, [](const auto& column) { return column.second.empty(); });
  return columns;
}

std::string explain_shape(std::string_view where, const Value& object, const Columns& given, bool chats) {
  const Survey found = survey(object);
  Names shown;
  for (const std::string& name : found.all) shown.push_back(excerpt(name));
  std::string text = fmt::format("{}: its fields ({}) are not a known shape", where,
                                 shown.empty() ? "none" : fmt::format("{}", fmt::join(shown, ", ")));
  for (const auto& [ours, theirs] : given) {
    if (ours != "role" && ours != "content" && object[theirs].is_missing()) {
      text += fmt::format(", and it lacks the {} that data.columns.{} names", excerpt(theirs), ours);
    }
  }
  for (const auto& [question, answer] : {std::pair("instruction", "output"), std::pair("prompt", "completion")}) {
    if (object[question].text && found.texts.size() == 1 && !given.contains(answer))
      text += fmt::format(", since its \"{}\" is null or missing", answer);
  }
  if (object["role"].text && !object["content"].is_missing()) {
    return text + R"(; that is one turn, so put each conversation's turns in a record: {"messages": [...]})";
  }
  if (found.record_lists.size() == 1 && found.texts.size() < 2 && found.turn_lists.empty()) {
    return text + fmt::format("; if the records are those in {}, save that list by itself, as jq does",
                              excerpt(found.record_lists.front()));
  }
  const Columns guess = guess_columns(object, chats);
  if (guess.empty() || guess == given)
    return text + fmt::format("; {}, or name your fields for them in data.columns", known_shapes);
  Names pairs;
  for (const char* ours :
       {"system", "prompt", "completion", "instruction", "input", "output", "messages", "text", "input_ids"}) {
    if (guess.contains(ours)) pairs.push_back(fmt::format("{} = {}", ours, json_string(guess.at(ours))));
  }
  return text + fmt::format("; if this is what they mean, set:\n  data.columns = {{ {} }}", fmt::join(pairs, ", "));
}

}  // namespace zt::data
