#pragma once

// A conversation in the form in which a template takes it, with each piece of its text marked by where it came from.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "data/chat/conversation.hpp"

namespace zt::data {

/// What trial conversations have shown of a template's ways.
struct Habits {
  std::vector<std::string_view> reasoning_keys;  ///< Those that it writes.
  bool knows_developer = true;
  bool writes_argument_text = false;  ///< Arguments that come as JSON text are written as they are.
};

/// How far a conversation is changed for a template that fails on it.
enum class Mending : std::uint8_t {
  none,
  filled_in,       ///< With an empty content for none, ids for calls, and tools in OpenAI's wrapping.
  argument_texts,  ///< The same, with arguments as JSON text.
};

/// What a Quote's source stands for.
struct Origin {
  enum class Part : std::uint8_t { content, reasoning, call, arguments, other, tool };

  std::int64_t turn = -1;  ///< -1 for what belongs to no turn.
  Part part = Part::other;
  std::string name;                ///< Of another field.
  std::int64_t least_letters = 0;  ///< If a template writes fewer, other than white space, it has dropped some.
};

struct TemplateInput {
  std::vector<jinja::Value> messages;
  jinja::Fields variables;
  std::vector<Origin> origins;
};

/// A tool as OpenAI gives it, and as servers therefore do.
jinja::Value wrapped_tool(const jinja::Value& tool);

/// The bytes of `text` that are not white space.
std::int64_t count_letters(std::string_view text);

/// `source` is the template's text.
TemplateInput make_template_input(const Conversation& conversation, const Habits& habits, Mending mending,
                                  std::string_view source);

}  // namespace zt::data
