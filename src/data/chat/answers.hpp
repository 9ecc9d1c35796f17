#pragma once

// From a conversation, through a chat template, to the text that is trained and the answers in it.

#include <vector>

#include "data/chat/chat_template.hpp"
#include "data/findings.hpp"

namespace zt::data {

/// The whole conversation, as apply_chat_template writes it.
ExampleText write_whole(const ChatTemplate& format, const Conversation& conversation, Findings& findings);

/// Its last turn, which is an answer, after exactly the prompt that a server gives it.
ExampleText write_last_answer(const ChatTemplate& format, const Conversation& conversation, Findings& findings);

std::vector<Stretch> quoted_stretches(const jinja::Text& text);

}  // namespace zt::data
