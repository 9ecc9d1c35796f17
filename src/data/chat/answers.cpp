#include "data/chat/answers.hpp"

#include <algorithm>
#include <utility>

#include "data/tokenizer/unicode.hpp"

namespace zt::data {
namespace {

using jinja::Quote;
using jinja::Text;
using Part = Origin::Part;

constexpr std::size_t nowhere = std::string::npos;
/// Each prompt is a rendering of all before it. Of a long conversation's, the first ones and the last are made.
constexpr std::size_t most_prompts = 32;

/// Where in `text` the prompt's `tail` ends, if the two are laid side by side as well as they can be.
std::size_t end_of_match(std::string_view tail, std::string_view text) {
  constexpr std::size_t window = 512;
  constexpr std::size_t shortest_later_run = 8;
  if (text.starts_with(tail)) return tail.size();
  tail.remove_prefix(tail.size() - std::min(tail.size(), window));
  std::size_t done = text.size() - std::min(text.size(), window);
  for (std::size_t shortest = 1; !tail.empty(); shortest = shortest_later_run) {
    // The longest run of bytes that both have; of two as long, the one later in the tail.
    struct {
      std::size_t length = 0, tail_end = 0, text_end = 0;
    } best;
    std::vector<std::size_t> runs(text.size() - done + 1);
    for (std::size_t i = 1; i <= tail.size(); ++i) {
      for (std::size_t j = runs.size() - 1; j > 0; --j) {
        runs[j] = tail[i - 1] == text[done + j - 1] ? runs[j - 1] + 1 : 0;
        if (runs[j] >= best.length) best = {runs[j], i, done + j};
      }
    }
    if (best.length < shortest) return whole_words(text, done);
    tail.remove_prefix(best.tail_end);
    done = best.text_end;
  }
  return done;
}

/// An answer, and the template's own text before it, back to the last words of another turn.
struct Placed : Answer {
  std::size_t frame_begin = 0;
  bool follows_prompt = true;  ///< Whether all text before it is the prompt that a server gives.
  bool is_written = true;      ///< False if the turn says something, and the template writes none of it.
  bool is_trained = false;
};

/// Finds a rendering's answers, in order.
class AnswerFinder {
 public:
  AnswerFinder(const Framing& framing, const Conversation& conversation, Rendering& whole)
      : framing_(&framing), turns_(&conversation.turns), whole_(&whole), first_quotes_(turns_->size(), nowhere) {
    for (std::size_t i = whole.text.quotes.size(); i-- > 0;) {
      if (const std::int64_t turn = turn_at(i); turn >= 0) first_quotes_[turn] = i;
    }
  }

  /// It completes the rendering's text if a last answer lacks its ending.
  Placed place(std::size_t turn, const std::optional<Text>& prompt) {
    const std::vector<Quote>& quotes = whole_->text.quotes;
    const std::string_view text = whole_->text.bytes;
    const Turn& answer = (*turns_)[turn];
    const std::size_t first = first_quote_from(turn);
    const std::size_t words_begin = std::max(done_, first < quotes.size() ? quotes[first].begin : text.size());
    Placed placed{.frame_begin = std::max(done_, first > 0 ? quotes[first - 1].end : 0)};
    placed.is_written = first_quotes_[turn] != nowhere || (count_letters(answer.text()) == 0 && answer.calls.empty());
    placed.is_trained = placed.is_written && answer.trained;
    placed.follows_prompt = !prompt || text.starts_with(prompt->bytes);
    if (prompt && placed.follows_prompt) {
      placed.begin = std::max(done_, prompt->bytes.size());
    } else {
      const std::string_view tail = prompt && !prompt->quotes.empty()
                                        ? std::string_view(prompt->bytes).substr(prompt->quotes.back().end)
                                        : framing_->prompt_tail;
      placed.begin =
          placed.frame_begin + end_of_match(tail, text.substr(placed.frame_begin, words_begin - placed.frame_begin));
    }

    // A call's name may come again at the head of its result, so it does not count as the turn's last words.
    placed.end = placed.begin;
    std::size_t next = first;
    for (; next < quotes.size() && std::cmp_equal(turn_at(next), turn); ++next) {
      const Part part = whole_->origin_of(quotes[next]).part;
      if (next == first || (part != Part::call && part != Part::other))
        placed.end = std::max(placed.end, quotes[next].end);
    }
    close(placed, answer.calls.empty() ? framing_->endings : framing_->call_endings,
          next < quotes.size() ? quotes[next].begin : text.size(), turn + 1 == turns_->size());
    done_ = placed.is_written ? placed.end : placed.frame_begin;
    return placed;
  }

 private:
  [[nodiscard]] std::int64_t turn_at(std::size_t quote) const {
    return whole_->origin_of(whole_->text.quotes[quote]).turn;
  }

  /// Of this turn or, if it has no words, of the next that has. A system turn may stand anywhere.
  std::size_t first_quote_from(std::size_t turn) {
    const auto has_place = [&](std::size_t at) {
      return first_quotes_[at] != nowhere && (*turns_)[at].role != "system";
    };
    for (next_placed_ = std::max(next_placed_, turn); next_placed_ < turns_->size(); ++next_placed_) {
      if (has_place(next_placed_)) return first_quotes_[next_placed_];
    }
    return whole_->text.quotes.size();
  }

  /// Takes the answer on through its ending, which lies before `limit`.
  void close(Placed& placed, const std::vector<Ending>& endings, std::size_t limit, bool is_last) {
    std::string& text = whole_->text.bytes;
    const std::string_view after = std::string_view(text).substr(placed.end, std::max(limit, placed.end) - placed.end);
    for (const Ending& ending : endings) {
      if (const std::size_t at = after.find(ending.mark); at != nowhere) {
        placed.end += at + ending.mark.size();
      } else if (is_last && !ending.missing.empty()) {
        text += ending.missing;
        placed.end = text.size();
      } else {
        continue;
      }
      placed.stops = ending.stops;
      return;
    }
    if (is_last) placed.end = text.size();
  }

  const Framing* framing_;
  const std::vector<Turn>* turns_;
  Rendering* whole_;
  std::vector<std::size_t> first_quotes_;  ///< By turn.
  std::size_t next_placed_ = 0;
  std::size_t done_ = 0;
};

/// The answer that a {% generation %} mark is about: one that it overlaps, or else the one in whose frame it ends.
const Placed* owner_of(Stretch mark, std::span<const Placed> answers) {
  const Placed* unwritten = nullptr;
  auto next = std::ranges::upper_bound(answers, mark.begin, {}, &Placed::end);
  for (; next != answers.end() && next->begin < mark.end; ++next) {
    if (next->is_written) return &*next;
    unwritten = &*next;
  }
  if (unwritten != nullptr) return unwritten;
  next = std::ranges::lower_bound(answers, mark.end, {}, &Placed::frame_begin);
  return next == answers.begin() ? nullptr : &*(next - 1);
}

/// The origins of `input` of which `text` has less than all, in order.
std::vector<const Origin*> dropped_origins(const TemplateInput& input, const Text& text) {
  std::vector<std::int64_t> letters(input.origins.size());
  for (const Quote& quote : text.quotes) {
    letters[quote.source] += count_letters(std::string_view(text.bytes).substr(quote.begin, quote.end - quote.begin));
  }
  std::vector<const Origin*> dropped;
  for (std::size_t i = 0; i < letters.size(); ++i) {
    if (letters[i] < input.origins[i].least_letters) dropped.push_back(&input.origins[i]);
  }
  return dropped;
}

/// `turn` is an answer with the template's text before it. A lone </think> is how some templates turn thinking off.
void note_odd_thoughts(std::string_view turn, Findings& findings) {
  const auto count = [&](std::string_view tag) {
    int found = 0;
    for (std::size_t at = turn.find(tag); at != nowhere; at = turn.find(tag, at + 1)) ++found;
    return found;
  };
  if (count("</think>") > 1 || count("<think>") > count("</think>")) findings.note(Finding::odd_thoughts);
}

/// `splitting_helps` says that the text would not be lost in an example of its own.
void note_loss(const Origin& origin, const Conversation& conversation, bool splitting_helps, Findings& findings) {
  if (origin.part == Part::other) {
    findings.note(Finding::unused_field, excerpt(origin.name) + (origin.turn < 0 ? "" : " of a turn"));
  } else if (origin.part == Part::tool) {
    findings.note(Finding::dropped_text, "\"tools\"");
  } else if (const Turn& turn = conversation.turns[origin.turn]; origin.part == Part::content) {
    findings.note(
        splitting_helps ? Finding::dropped_from_answer : Finding::dropped_text,
        turn.is_answer() ? "some text of answers, such as reasoning in <think>" : "text of " + turn.role + " turns");
  } else if (origin.part == Part::reasoning) {
    findings.note(splitting_helps ? Finding::dropped_from_answer : Finding::dropped_text,
                  "the reasoning in " + excerpt(turn.reasoning_key));
  } else {
    findings.note(Finding::dropped_text, "\"tool_calls\"");
  }
}

void note_written_null(const Turn& turn, const Rendering& whole, const Answer& answer, Findings& findings) {
  if (!turn.content.is(jinja::Value::Kind::none)) return;
  const Text written = whole.text.part(answer);
  const auto call =
      std::ranges::find(written.quotes, Part::call, [&](const Quote& quote) { return whole.origin_of(quote).part; });
  const std::size_t begin = call == written.quotes.begin() ? 0 : (call - 1)->end;
  const Text before = written.part({begin, call == written.quotes.end() ? written.bytes.size() : call->begin});
  for (const char* word : {"None", "null"}) {
    if (before.bytes.find(word) != nowhere) findings.note(Finding::wrote_null, word);
  }
}

void note_renaming(const Conversation& conversation, const Rendering& whole, Findings& findings) {
  for (const Origin& origin : whole.input.origins) {
    if (origin.part != Part::reasoning || origin.name == conversation.turns[origin.turn].reasoning_key) continue;
    findings.note(
        Finding::renamed_reasoning,
        fmt::format("{} as {}", excerpt(conversation.turns[origin.turn].reasoning_key), excerpt(origin.name)));
  }
}

/// Where the prompt has opened a tag with which the answer starts too, the answer goes on from after it.
std::size_t repeated_opening(std::string_view prompt, std::string_view answer) {
  const std::string_view tag = answer.substr(0, answer.starts_with('<') ? answer.find('>') + 1 : 0);
  const std::size_t last = prompt.find_last_not_of(" \n") + 1;
  if (tag.empty() || !prompt.substr(0, last).ends_with(tag)) return 0;
  return last == prompt.size() ? tag.size() : std::min(answer.find_first_not_of(" \n", tag.size()), answer.size());
}

}  // namespace

std::vector<Stretch> quoted_stretches(const Text& text) { return {text.quotes.begin(), text.quotes.end()}; }

ExampleText write_whole(const ChatTemplate& format, const Conversation& conversation, Findings& findings) {
  const std::vector<Turn>& turns = conversation.turns;
  Rendering whole = format.render(conversation, false);
  AnswerFinder finder(format.framing(), conversation, whole);
  ExampleText example;
  std::vector<Placed> answers;
  std::vector<std::size_t> ends(turns.size(), nowhere);  // Of the trained answers.
  std::optional<Text> prompt;
  for (std::size_t i = 0; i < turns.size(); ++i) {
    if (!turns[i].is_answer()) continue;
    const bool prompts = turns[i].trained && (example.answers.size() < most_prompts || i + 1 == turns.size());
    prompt = prompts ? format.prompt_for(whole, i) : std::nullopt;
    const Placed& placed = answers.emplace_back(finder.place(i, prompt));
    if (!placed.is_trained) continue;
    if (!placed.follows_prompt) findings.note(Finding::prompt_differs);
    note_written_null(turns[i], whole, placed, findings);
    note_odd_thoughts(std::string_view(whole.text.bytes).substr(0, placed.end).substr(placed.frame_begin), findings);
    example.answers.push_back(placed);
    ends[i] = placed.end;
  }
  if (!whole.text.generated.empty()) {
    std::ranges::copy_if(whole.text.generated, std::back_inserter(example.generated.emplace()), [&](Stretch mark) {
      const Placed* owner = owner_of(mark, answers);
      return mark.end > mark.begin && (owner == nullptr || owner->is_trained);
    });
  } else if (std::ranges::any_of(whole.text.quotes, [&](const Quote& quote) {
               const Origin& origin = whole.origin_of(quote);
               return origin.part == Part::content && quote.begin >= ends[origin.turn];
             })) {
    findings.note(Finding::moved_words);
  }
  note_renaming(conversation, whole, findings);
  const std::vector<const Origin*> not_served = dropped_origins(whole.input, prompt.value_or(Text{}));
  for (const Origin* origin : dropped_origins(whole.input, whole.text)) {
    const Turn* turn = origin->turn < 0 ? nullptr : &turns[origin->turn];
    const bool of_answer = turn != nullptr && turn->is_answer();
    if (of_answer && !turn->trained && (origin->part == Part::content || origin->part == Part::reasoning)) continue;
    const bool helps = of_answer ? origin->part == Part::content || (format.writes_reasoning() && turn != &turns.back())
                                 : !std::ranges::binary_search(not_served, origin);
    note_loss(*origin, conversation, helps, findings);
  }
  example.plain = quoted_stretches(whole.text);
  example.text = std::move(whole.text.bytes);
  return example;
}

ExampleText write_last_answer(const ChatTemplate& format, const Conversation& conversation, Findings& findings) {
  const std::size_t last = conversation.turns.size() - 1;
  const Turn& turn = conversation.turns.back();
  Rendering whole = format.render(conversation, false);
  const std::optional<Text> prompt = format.prompt_for(whole, last);
  AnswerFinder finder(format.framing(), conversation, whole);
  for (std::size_t i = 0; i < last; ++i) {
    if (conversation.turns[i].is_answer()) finder.place(i, std::nullopt);
  }
  const Placed placed = finder.place(last, prompt);
  note_written_null(turn, whole, placed, findings);
  note_renaming(conversation, whole, findings);

  Text answer = whole.text.part(placed);
  bool restored = false;
  for (const Origin* origin : dropped_origins(whole.input, whole.text)) {
    if (std::cmp_not_equal(origin->turn, last)) continue;
    if (origin->part == Part::content && turn.calls.empty() && !answer.quotes.empty()) {
      // Some templates never write thoughts, since they are made for history. The model is to write them all the same.
      const Text closing = answer.part({answer.quotes.back().end, answer.bytes.size()});
      answer = {std::string(turn.text()), {{{0, turn.text().size()}, answer.quotes.back().source}}};
      answer.append(closing);
      restored = true;
    } else {
      note_loss(*origin, conversation, false, findings);
    }
  }
  Text text = prompt.value_or(whole.text.part({0, placed.begin}));
  for (const Origin* origin : dropped_origins(whole.input, text)) {
    if (origin->turn < 0 || !conversation.turns[origin->turn].is_answer())
      note_loss(*origin, conversation, false, findings);
  }
  const std::size_t frame_begin = text.quotes.empty() ? text.bytes.size() : text.quotes.back().end;
  if (restored || !placed.follows_prompt)
    answer = answer.part({repeated_opening(text.bytes, answer.bytes), answer.bytes.size()});
  const std::size_t begin = text.bytes.size();
  text.generated.clear();
  text.append(answer);
  note_odd_thoughts(std::string_view(text.bytes).substr(frame_begin), findings);
  ExampleText example{.text = text.bytes, .plain = quoted_stretches(text), .keeps_prompt = true};
  if (placed.is_written) example.answers.push_back({{begin, text.bytes.size()}, placed.stops});
  if (placed.is_written && !restored && !text.generated.empty()) example.generated = text.generated;
  return example;
}

}  // namespace zt::data
