#pragma once

// A chat template, run as Transformers runs it. No format is known beforehand: where its answers begin and end, and
// which fields it reads, are learnt by running it.

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/chat/template_input.hpp"
#include "data/jinja/template.hpp"
#include "data/tokenizer/spec.hpp"

namespace zt::data {

/// A conversation as a template has written it.
struct Rendering {
  TemplateInput input;
  jinja::Text text;

  [[nodiscard]] const Origin& origin_of(const jinja::Quote& quote) const { return input.origins[quote.source]; }
};

/// Text of the template's own that ends an answer.
struct Ending {
  std::string mark;
  bool stops = true;
  std::string missing;  ///< Where only the start of the next turn ends an answer: what a last answer lacks.
};

/// What stands around answers.
struct Framing {
  std::string prompt_tail;  ///< Between a question and its answer.
  std::vector<Ending> endings;
  std::vector<Ending> call_endings;
};

class ChatTemplate {
 public:
  /// `spec` is null for the `bytes` tokenizer. `stops` are the tokens on which the model stops already.
  ChatTemplate(NamedText source, const TokenizerSpec* spec, std::span<const Token> stops);

  [[nodiscard]] const Framing& framing() const { return framing_; }
  [[nodiscard]] bool writes_reasoning() const { return !habits_.reasoning_keys.empty(); }
  /// A conversation on which the template fails is mended, if that helps; otherwise it is an InputError.
  [[nodiscard]] Rendering render(const Conversation& conversation, bool for_prompt) const;
  /// What a server gives the model to have it write turn `turn` of `whole`; nothing if the template fails on that.
  [[nodiscard]] std::optional<jinja::Text> prompt_for(const Rendering& whole, std::size_t turn) const;

 private:
  [[nodiscard]] jinja::Text run(const TemplateInput& input, std::size_t turns, bool for_prompt) const;
  [[nodiscard]] std::optional<Rendering> try_turns(std::vector<Turn> turns, bool for_prompt = false) const;
  [[nodiscard]] std::vector<Ending> learn_endings(const Turn& answer, const Turn& next,
                                                  std::span<const Token> stops) const;
  void learn_habits();

  NamedText source_;
  const TokenizerSpec* spec_;
  jinja::Template parsed_;
  jinja::Fields token_variables_;
  Habits habits_;
  Framing framing_;
};

/// `length`, or less, so that the start of `text` does not end within a word or a tag.
std::size_t whole_words(std::string_view text, std::size_t length);

}  // namespace zt::data
