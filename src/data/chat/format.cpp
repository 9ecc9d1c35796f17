#include "data/chat/format.hpp"

#include <algorithm>
#include <utility>

#include "data/chat/answers.hpp"
#include "data/tokenizer/encoder.hpp"
#include "data/tokenizer/load.hpp"
#include "support/error.hpp"
#include "support/folders.hpp"
#include "support/text.hpp"

namespace zt::data {
namespace {

constexpr std::string_view other_formats =
    R"(set data.chat_template to a Jinja file, or give each role's text in [data.chat], as in user = { prefix = "User: ", suffix = "\n" })";
constexpr std::size_t most_split_answers = 1024;
constexpr std::size_t most_split_bytes = 256 << 20;

/// An answer's labels reach through the suffix's first special token, which ends the turn, or else through all of it.
std::size_t trained_bytes_of(std::string_view suffix, const TokenizerSpec* spec) {
  for (const auto& [place, token] : find_spellings(spec, suffix)) {
    if (token->special) return place.end;
  }
  return suffix.size();
}

std::string jinja_string(std::string_view text) {
  std::string literal;
  for (const char letter : text) {
    const bool escaped = letter == '\\' || letter == '\'' || static_cast<unsigned char>(letter) < ' ';
    literal += escaped ? fmt::format("\\x{:02x}", static_cast<int>(letter)) : std::string(1, letter);
  }
  return "'" + literal + "'";
}

/// What a template has to write before `text` to get the tokens that the tokenizer gives it unasked: its prefix, and
/// the space that it may put before a text but not after a token. A text that spells the prefix does not get it twice.
std::string spelled_start(const Tokenizer& tokenizer, const std::string& text) {
  std::string start = tokenizer.decode(tokenizer.encode(""));
  if (text.starts_with(start)) return "";
  std::vector<Token> unspaced;
  Encoder(tokenizer.spec()).append(start + text + "A", Place::start, unspaced);
  return unspaced == tokenizer.encode(text + "A") ? start : start + " ";
}

std::string template_of_roles(const std::map<std::string, RoleFormat>& roles, const Tokenizer& tokenizer) {
  std::string text = "{%- for message in messages %}\n";
  const char* keyword = "if";
  for (const auto& [role, format] : roles) {
    text += fmt::format(
        "  {{%- {} message['role'] in ['{}'{}] %}}\n    {{{{- ({} if loop.first else {}) + message['content'] + {} "
        "}}}}\n",
        keyword, role, role == "system" ? ", 'developer'" : "",
        jinja_string(spelled_start(tokenizer, format.prefix) + format.prefix), jinja_string(format.prefix),
        jinja_string(format.suffix));
    keyword = "elif";
  }
  text +=
      "  {%- else %}\n    {{- raise_exception('the model was trained without ' + message['role'] + ' turns') }}\n"
      "  {%- endif %}\n{%- endfor %}\n";
  return text + fmt::format("{{%- if add_generation_prompt %}}\n  {{{{- {} }}}}\n{{%- endif %}}",
                            jinja_string(roles.at("assistant").prefix));
}

/// A question is an instruction, and after an empty line, its input.
std::string template_of_alpaca(const Tokenizer& tokenizer, std::span<const Token> end_tokens) {
  const auto with_gaps = [](std::string_view prompt) {
    return replace_all(replace_all(jinja_string(prompt), "INSTRUCTION", "' + parts[0] + '"), "INPUT",
                       "' + parts[1] + '");
  };
  return fmt::format(
      "{{{{- {} }}}}\n{{%- for message in messages %}}\n"
      "  {{%- set parts = message['content'].split('\\n\\n', 1) %}}\n"
      "  {{%- if message['role'] == 'user' %}}\n    {{{{- {} if parts[1] else {} }}}}\n"
      "  {{%- elif message['role'] == 'assistant' %}}\n    {{{{- message['content'] + {} }}}}\n"
      "  {{%- else %}}\n    {{{{- raise_exception('the model was trained without ' + message['role'] + ' turns') }}}}\n"
      "  {{%- endif %}}\n{{%- endfor %}}",
      jinja_string(spelled_start(tokenizer, alpaca_prompt("", ""))), with_gaps(alpaca_prompt("INSTRUCTION", "INPUT")),
      replace_all(with_gaps(alpaca_prompt("INSTRUCTION", "")), "parts[0]", "message['content']"),
      jinja_string(tokenizer.decode(end_tokens.first(std::min<std::size_t>(end_tokens.size(), 1)))));
}

}  // namespace

ChatFormat::ChatFormat(Tokenizer tokenizer, const DataConfig& data, std::vector<Token> stops)
    : tokenizer_(std::move(tokenizer)), stops_(std::move(stops)), roles_(data.chat) {
  if (roles_.contains("assistant"))
    trained_suffix_bytes_ = trained_bytes_of(roles_["assistant"].suffix, tokenizer_.spec());
  if (!data.chat_template.empty()) {
    templates_[0].source = read_given_template(data);
  } else if (!is_by_role() && !tokenizer_.is_bytes()) {
    templates_[0].source = tokenizer_.spec()->chat_template;
    templates_[1].source = tokenizer_.spec()->tool_template;
  }
}

bool ChatFormat::writes_date() const {
  return std::ranges::any_of(templates_,
                             [](const Lazy& one) { return one.source.text.find("strftime_now") != std::string::npos; });
}

const ChatTemplate& ChatFormat::template_for(const Conversation& conversation) const {
  const Lazy& lazy = templates_.at(!conversation.tools.empty() && !templates_[1].source.text.empty() ? 1 : 0);
  std::call_once(lazy.once, [&] {
    lazy.problem = "conversations need a chat format, and the tokenizer has no chat template";
    try {
      if (!lazy.source.text.empty())
        lazy.ready = std::make_shared<const ChatTemplate>(lazy.source, tokenizer_.spec(), stops_);
    } catch (const InputError& error) {
      lazy.problem = error.what();
    }
  });
  if (lazy.ready == nullptr) throw jinja::Unsupported("{}", lazy.problem);
  return *lazy.ready;
}

std::vector<ExampleText> ChatFormat::write(const Conversation& conversation, bool split, Findings& findings) const {
  std::vector<ExampleText> examples;
  const auto add = [&](const Conversation& turns, const auto& by_template) {
    if (is_by_role()) return examples.push_back(write_by_role(turns, findings));
    try {
      examples.push_back(by_template(template_for(turns), turns, findings));
    } catch (const jinja::Unsupported& error) {
      throw InputError("{}; {}", error.what(), other_formats);
    } catch (const InputError& error) {
      const bool is_part = turns.turns.size() < conversation.turns.size();
      throw InputError("{}; {}", error.what(),
                       is_part ? fmt::format("data.split_turns gives it the turns up to number {} alone, so mark that "
                                             "answer with \"train\": false, or remove the line",
                                             turns.turns.size())
                               : "mend or remove the line, or set data.chat_template to another template");
    }
  };
  Conversation so_far{.tools = conversation.tools, .variables = conversation.variables};
  std::size_t bytes = 0;
  for (const Turn& turn : split ? std::span(conversation.turns) : std::span<const Turn>()) {
    so_far.turns.push_back(turn);
    if (!turn.is_answer() || !turn.trained) continue;
    add(so_far, write_last_answer);
    so_far.turns.back().trained = false;
    bytes += examples.back().text.size();
    if (examples.size() > most_split_answers || bytes > most_split_bytes) {
      throw InputError(
          "an example for each answer makes more than the limit of {} examples or {}; cut the conversation up",
          most_split_answers, format_bytes(most_split_bytes));
    }
  }
  if (examples.empty()) add(conversation, write_whole);
  return examples;
}

std::vector<Token> ChatFormat::encode_prompt(const Conversation& conversation) const {
  const jinja::Text prompt = template_for(conversation).render(conversation, true).text;
  std::vector<Token> tokens;
  Encoder(tokenizer_.spec()).append(prompt.bytes, Place::start, tokens);
  return tokens;
}

ExampleText ChatFormat::write_by_role(const Conversation& conversation, Findings& findings) const {
  if (!conversation.tools.empty()) findings.note(Finding::dropped_text, "\"tools\"");
  for (const jinja::Field& field : conversation.variables) findings.note(Finding::unused_field, excerpt(field.name()));
  ExampleText example{.takes_prefix = true};
  for (const Turn& turn : conversation.turns) {
    if (turn.role == "tool" || !turn.calls.empty()) {
      throw InputError("it has tool calls, for which [data.chat] has no form; set data.chat_template in its place");
    }
    const std::string role = turn.role == "developer" ? "system" : turn.role;
    if (!roles_.contains(role))
      throw InputError("it has a {0} turn, and there is no data.chat.{0}; {1}", role, other_formats);
    if (!turn.reasoning.empty())
      findings.note(Finding::dropped_text, "the reasoning in " + excerpt(turn.reasoning_key));
    for (const jinja::Field& field : turn.others)
      findings.note(Finding::unused_field, excerpt(field.name()) + " of a turn");
    example.text += roles_.at(role).prefix;
    const Stretch content{example.text.size(), example.text.size() + turn.text().size()};
    example.text.append(turn.text()).append(roles_.at(role).suffix);
    if (!turn.text().empty()) example.plain.push_back(content);
    if (turn.is_answer() && turn.trained)
      example.answers.push_back({{content.begin, content.end + trained_suffix_bytes_}});
  }
  example.keeps_prompt = example.answers.size() == 1;
  return example;
}

NamedText read_given_template(const DataConfig& data) {
  if (data.chat_template.empty()) return {};
  NamedText given = is_folder(data.chat_template) ? NamedText{} : read_template(data.chat_template);
  if (given.text.find("{{") == std::string::npos) {
    throw InputError("{}: data.chat_template: there is no Jinja template there; give the path of a .jinja file",
                     data.chat_template.string());
  }
  try {
    jinja::parse_template(given.text);
  } catch (const InputError& error) {
    throw InputError("{}: {}; mend the file", given.name, error.what());
  }
  return given;
}

std::string alpaca_prompt(std::string_view instruction, std::string_view input) {
  return fmt::format(
      "Below is an instruction that describes a task{}. Write a response that appropriately completes the request.\n\n"
      "### Instruction:\n{}\n\n{}### Response:\n",
      input.empty() ? "" : ", paired with an input that provides further context", instruction,
      input.empty() ? "" : fmt::format("### Input:\n{}\n\n", input));
}

std::string template_to_export(const DataConfig& data, const std::filesystem::path& model_folder,
                               bool used_alpaca_prompt, std::span<const Token> end_tokens) {
  if (data.chat.contains("assistant")) return template_of_roles(data.chat, open_tokenizer(data, model_folder));
  if (used_alpaca_prompt) return template_of_alpaca(open_tokenizer(data, model_folder), end_tokens);
  return read_given_template(data).text;
}

}  // namespace zt::data
