#pragma once

// From a conversation to the text that a model is trained on, and the template that gives a server the same text.

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/chat/conversation.hpp"
#include "data/findings.hpp"
#include "data/tokenizer.hpp"
#include "data/tokenizer/spec.hpp"

namespace zt::data {

class ChatTemplate;

/// The roles of data.chat if there are any, or data.chat_template, or else the tokenizer's chat templates. Any number
/// of threads may use one.
class ChatFormat {
 public:
  /// It does not throw for a missing or unusable template of the tokenizer's, which only conversations need. `stops`
  /// are the tokens on which the model stops already.
  ChatFormat(Tokenizer tokenizer, const DataConfig& data, std::vector<Token> stops);

  [[nodiscard]] bool is_given() const { return is_by_role() || !templates_[0].source.text.empty(); }
  [[nodiscard]] bool is_by_role() const { return !roles_.empty(); }
  /// Whether the text depends on the day on which it is made.
  [[nodiscard]] bool writes_date() const;
  /// The whole conversation as one example or, with `split`, one for each trained answer. A conversation that cannot be
  /// written is an InputError.
  [[nodiscard]] std::vector<ExampleText> write(const Conversation& conversation, bool split, Findings& findings) const;
  /// The ids of apply_chat_template(messages, add_generation_prompt=True).
  [[nodiscard]] std::vector<Token> encode_prompt(const Conversation& conversation) const;

 private:
  /// A template is tried out when the first conversation needs it.
  struct Lazy {
    NamedText source;
    mutable std::once_flag once;
    mutable std::shared_ptr<const ChatTemplate> ready;
    mutable std::string problem;
  };

  [[nodiscard]] const ChatTemplate& template_for(const Conversation& conversation) const;
  [[nodiscard]] ExampleText write_by_role(const Conversation& conversation, Findings& findings) const;

  Tokenizer tokenizer_;
  std::vector<Token> stops_;
  std::map<std::string, RoleFormat> roles_;
  std::size_t trained_suffix_bytes_ = 0;
  std::array<Lazy, 2> templates_;  ///< The second is for conversations with tools, if there is one.
};

/// The text of data.chat_template, which must be a template that can be read; empty if the key is not set.
NamedText read_given_template(const DataConfig& data);

/// The prompt that Stanford's Alpaca was trained with.
std::string alpaca_prompt(std::string_view instruction, std::string_view input);

/// The template that an export needs in place of its tokenizer's, to prompt as training did; empty if it needs none.
std::string template_to_export(const DataConfig& data, const std::filesystem::path& model_folder,
                               bool used_alpaca_prompt, std::span<const Token> end_tokens);

}  // namespace zt::data
