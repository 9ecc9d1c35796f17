#pragma once

// A conversation, whichever shape its record had, and the text that is made of it.

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/jinja/value.hpp"

namespace zt::data {

/// The names that data and templates have for an answer's thoughts.
inline constexpr std::array<std::string_view, 4> reasoning_keys{"reasoning_content", "thinking", "reasoning",
                                                                "thought"};

struct ToolCall {
  jinja::Fields function;  ///< "name" and "arguments", which are an object or its JSON.
  jinja::Fields around;    ///< Such as "id".
};

struct Turn {
  std::string role;      ///< system, developer, user, assistant or tool.
  jinja::Value content;  ///< Text; beside calls it may be none, or undefined.
  std::string reasoning_key;
  std::string reasoning;
  std::vector<ToolCall> calls;
  jinja::Fields others;  ///< What else the turn has, which a template may read.
  bool trained = true;   ///< Whether an answer gives labels.

  [[nodiscard]] bool is_answer() const { return role == "assistant"; }
  [[nodiscard]] std::string_view text() const { return content.text ? std::string_view(content.text->bytes) : ""; }
};

inline Turn turn_of(std::string role, std::string text) {
  return {std::move(role), jinja::text_value(std::move(text))};
}

struct Conversation {
  std::vector<Turn> turns;
  std::vector<jinja::Value> tools;
  jinja::Fields variables;  ///< More for the template, such as "documents" or "enable_thinking".
};

/// From where its prompt ends, through what ends the turn.
struct Answer : Stretch {
  bool stops = true;  ///< Whether a server should stop on its last token.
};

struct ExampleText {
  std::string text;
  std::vector<Stretch> plain;  ///< What the record said. A special token's spelling in there stays text.
  std::vector<Answer> answers;
  std::optional<std::vector<Stretch>> generated;  ///< What is trained in place of the answers, if a template says so.
  bool takes_prefix = false;  ///< Whether the tokenizer's own prefix goes first; a template writes its own.
  bool keeps_prompt = false;  ///< Whether no token may span the start of its one answer.
};

}  // namespace zt::data
