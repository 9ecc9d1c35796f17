#include "data/chat/chat_template.hpp"

#include <algorithm>
#include <exception>
#include <utility>

#include "data/tokenizer/encoder.hpp"

namespace zt::data {
namespace {

using namespace jinja;

constexpr std::string_view blanks = " \t\r\n";
constexpr std::string_view trial_arguments = R"({"where": "there"})";

Turn question() { return turn_of("user", "Which way?"); }
Turn answer() { return turn_of("assistant", "That way."); }

Turn call(Value arguments) {
  Turn turn = turn_of("assistant", "");
  turn.calls.push_back({{{text_value("name"), text_value("look")}, {text_value("arguments"), std::move(arguments)}}});
  return turn;
}

/// What the template has written after the last words of a turn, up to those of another.
std::string tail_of(const std::optional<Rendering>& rendering, std::int64_t turn) {
  if (!rendering) return "";
  Stretch tail;
  for (const Quote& quote : rendering->text.quotes) {
    const Origin& origin = rendering->origin_of(quote);
    if (origin.turn == turn && (origin.part == Origin::Part::content || origin.part == Origin::Part::arguments)) {
      tail = {quote.end, rendering->text.bytes.size()};
    } else if (origin.turn != turn) {
      tail.end = std::min(tail.end, quote.begin);
    }
  }
  return rendering->text.part(tail).bytes;
}

bool writes(const std::optional<Rendering>& rendering, std::string_view text) {
  return rendering && rendering->text.bytes.find(text) != std::string::npos;
}

std::string_view trimmed(std::string_view text) {
  text = text.substr(0, text.find_last_not_of(blanks) + 1);
  return text.substr(std::min(text.find_first_not_of(blanks), text.size()));
}

/// Where the tokens that open a conversation end its `closing`: some templates always go on to start the next answer.
std::size_t before_opener(const TokenizerSpec* spec, std::string_view text, std::string_view closing,
                          std::span<const Token> stops) {
  const auto opening = find_spellings(spec, text);
  for (const auto& [place, token] : find_spellings(spec, closing)) {
    for (std::size_t i = 0; i < std::min<std::size_t>(opening.size(), 2); ++i) {
      const bool leads =
          trimmed(text.substr(i == 0 ? 0 : opening[0].first.end)).starts_with(opening[i].second->content);
      if (leads && opening[i].second == token && std::ranges::count(stops, token->id) == 0) return place.begin;
    }
  }
  return closing.size();
}

/// The first token of `closing` on which the model stops already, or else its last token or tag.
std::string mark_in(const TokenizerSpec* spec, std::string_view closing, std::span<const Token> stops) {
  const auto tokens = find_spellings(spec, closing);
  for (const auto& [place, token] : tokens) {
    if (std::ranges::count(stops, token->id) > 0) return token->content;
  }
  if (!tokens.empty() && (tokens.back().second->special || tokens.back().first.end == closing.size())) {
    return tokens.back().second->content;
  }
  const std::size_t tag = closing.ends_with('>') ? closing.rfind('<') : std::string_view::npos;
  return std::string(closing.substr(tag == std::string_view::npos ? 0 : tag));
}

}  // namespace

std::size_t whole_words(std::string_view text, std::size_t length) {
  return text.substr(0, length).find_last_of(" \n>]:}") + 1;
}

ChatTemplate::ChatTemplate(NamedText source, const TokenizerSpec* spec, std::span<const Token> stops)
    : source_(std::move(source)), spec_(spec) {
  if (spec != nullptr) {
    for (const auto& [name, id] : spec->template_tokens) put(token_variables_, name, text_value(spec->spellings[id]));
  }
  try {
    parsed_ = parse_template(source_.text);
    learn_habits();
    framing_.prompt_tail = tail_of(try_turns({question()}, true), 0);
    framing_.endings = learn_endings(answer(), question(), stops);
    framing_.call_endings = learn_endings(call(from_json(trial_arguments, "")), turn_of("tool", "Fog."), stops);
  } catch (const InputError& error) {
    throw InputError("{}: {}", source_.name, error.what());
  }
  framing_.call_endings.insert(framing_.call_endings.end(), framing_.endings.begin(), framing_.endings.end());
}

Text ChatTemplate::run(const TemplateInput& input, std::size_t turns, bool for_prompt) const {
  Fields variables = token_variables_;
  variables.insert(variables.end(), input.variables.begin(), input.variables.end());
  put(variables, "messages", list({input.messages.begin(), input.messages.begin() + static_cast<std::int64_t>(turns)}));
  put(variables, "add_generation_prompt", boolean(for_prompt));
  return jinja::render(parsed_, variables);
}

Rendering ChatTemplate::render(const Conversation& conversation, bool for_prompt) const {
  std::exception_ptr failure;
  for (const Mending mending : {Mending::none, Mending::filled_in, Mending::argument_texts}) {
    Rendering rendering{make_template_input(conversation, habits_, mending, source_.text)};
    try {
      rendering.text = run(rendering.input, conversation.turns.size(), for_prompt);
      return rendering;
    } catch (const Unsupported&) {
      throw;
    } catch (const InputError&) {
      // The last mending is a guess, on which most templates fail for a reason of its own making.
      if (mending != Mending::argument_texts) failure = std::current_exception();
    }
  }
  std::rethrow_exception(failure);
}

std::optional<Text> ChatTemplate::prompt_for(const Rendering& whole, std::size_t turn) const {
  try {
    return run(whole.input, turn, true);
  } catch (const Unsupported&) {
    throw;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

/// A template may refuse a trial, and still write the conversations of the data.
std::optional<Rendering> ChatTemplate::try_turns(std::vector<Turn> turns, bool for_prompt) const {
  constexpr std::string_view tool = R"({"type": "function", "function": {"name": "look", "description": "Looks.",
      "parameters": {"type": "object", "properties": {"where": {"type": "string", "description": "Where."}},
      "required": ["where"]}}})";
  const bool calls = turns.size() > 1 && !turns[1].calls.empty();
  for (const bool with_tools : {calls, true}) {
    try {
      return render({turns, with_tools ? std::vector{from_json(tool, "")} : std::vector<Value>{}}, for_prompt);
    } catch (const Unsupported&) {
      throw;
    } catch (const InputError&) {
      if (with_tools) break;
    }
  }
  return std::nullopt;
}

void ChatTemplate::learn_habits() {
  constexpr std::string_view words = "Mind the gap.";
  std::vector<std::string_view> known;
  for (const std::string_view key : reasoning_keys) {
    Turn thinker = answer();
    thinker.reasoning_key = key;
    thinker.reasoning = words;
    if (writes(try_turns({question(), thinker}), words)) known.push_back(key);
  }
  habits_.reasoning_keys = known;
  habits_.knows_developer = writes(try_turns({turn_of("developer", std::string(words)), question(), answer()}), words);
  // The odd spacing tells text that was kept from text that was parsed.
  constexpr std::string_view arguments = R"({"where" :"there"})";
  habits_.writes_argument_text = true;
  const std::optional<Rendering> of_text = try_turns({question(), call(text_value(std::string(arguments)))});
  const std::optional<Rendering> of_object = try_turns({question(), call(from_json(arguments, ""))});
  // A template that has a syntax of its own for arguments, and lets text through all the same, needs the object.
  const auto bare = [](std::string text) {
    std::erase_if(text, [](char letter) { return letter == '"' || letter == '\'' || trimmed({&letter, 1}).empty(); });
    return text;
  };
  habits_.writes_argument_text =
      of_text && writes(of_text, arguments) && (!of_object || bare(of_object->text.bytes) == bare(of_text->text.bytes));
}

/// An answer's closing is what follows it both when it is the last turn and when `next` comes after it.
std::vector<Ending> ChatTemplate::learn_endings(const Turn& answer, const Turn& next,
                                                std::span<const Token> stops) const {
  const std::optional<Rendering> alone = try_turns({question(), answer});
  const std::string last = tail_of(alone, 1);
  const std::optional<Rendering> longer = try_turns({question(), answer, next});
  const std::string followed = longer ? tail_of(longer, 1) : last;
  std::size_t common = std::ranges::mismatch(last, followed).in1 - last.begin();
  if (common < last.size()) common = whole_words(last, common);
  common = before_opener(spec_, alone ? alone->text.bytes : "", std::string_view(last).substr(0, common), stops);
  const std::string_view closing = trimmed(std::string_view(last).substr(0, common));

  if (!answer.calls.empty()) {
    for (const Ending& plain : framing_.endings) {
      if (trimmed(plain.mark).empty() || followed.find(plain.mark) == std::string::npos) continue;
      return {{plain.mark, plain.stops, plain.mark}};
    }
  }
  const bool ends_by_next_turn = !framing_.endings.empty() && !framing_.endings.front().missing.empty();
  if (!closing.empty() && !ends_by_next_turn) return {{mark_in(spec_, closing, stops)}};

  std::vector<Ending> endings;
  const auto first_token_of = [&](std::string_view tail) {
    const auto tokens = find_spellings(spec_, tail.substr(common));
    const bool leads = !tokens.empty() && trimmed(tail.substr(common, tokens.front().first.begin)).empty();
    return std::string(leads ? tail.substr(common, tokens.front().first.end) : "");
  };
  if (const std::string own = first_token_of(last); !own.empty()) endings.push_back({std::string(trimmed(own))});
  if (const std::string start = first_token_of(followed); !start.empty()) {
    const std::string mark(trimmed(start));
    // What also ends a question may well end a part of an answer, such as its thoughts.
    const bool stops_too = endings.empty() || framing_.prompt_tail.find(mark) == std::string::npos;
    endings.push_back({mark, stops_too, endings.empty() ? start : ""});
  }
  if (endings.empty() && !closing.empty()) return {{mark_in(spec_, closing, stops)}};
  if (const std::size_t space = std::min(followed.find_first_not_of(blanks), followed.size()); space > 0) {
    endings.push_back({followed.substr(0, common > 0 ? std::min(space, common) : space)});
  }
  return endings;
}

}  // namespace zt::data
