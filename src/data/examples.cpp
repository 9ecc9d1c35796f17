#include "data/examples.hpp"

#include <algorithm>

#include "support/error.hpp"

namespace zt::data {

ChunkEncoder::ChunkEncoder(const Tokenization& tokenization)
    : tokenization_(&tokenization), spec_(tokenization.tokenizer.spec()), encoder_(spec_) {
  if (spec_ != nullptr) prefix_ = spec_->prefix;
}

TokenizedChunk ChunkEncoder::encode(const Chunk& chunk, const InputFile& file) {
  result_ = {.file = chunk.file};
  const Side& side = tokenization_->side;
  if (file.kind == FileKind::text && side.is_all()) {
    add_text(chunk.text, chunk.starts_file, chunk.ends_file);
  } else if (file.kind == FileKind::text) {
    const std::string own = side.paragraphs_of(chunk.text);
    if (!own.empty() || !chunk.starts_file || !chunk.ends_file) add_text(own, chunk.starts_file, chunk.ends_file);
  }
  for (const Chunk::Place& place : chunk.records) {
    const std::string where = fmt::format("{}:{}", file.path.native(), place.line);
    const jinja::Value object =
        parse_object(std::string_view(chunk.text).substr(place.begin, place.end - place.begin), where);
    if (Findings ignored; !side.is_all() && !side.takes(read(object, file.kind, where, ignored))) continue;
    result_.findings.begin_record(chunk.file, place.line);
    const std::vector<Record> records = read(object, file.kind, where, result_.findings);
    try {
      records.size() == 1 ? add_record(records.front()) : add_pair(records.front(), records.back());
    } catch (const InputError& error) {
      throw InputError("{}: {}", where, error.what());
    }
  }
  if (file.kind != FileKind::text) note_added_tokens();
  return std::move(result_);
}

std::vector<Record> ChunkEncoder::read(const jinja::Value& object, FileKind kind, std::string_view where,
                                       Findings& findings) const {
  std::vector<Record> records;
  if (tokenization_->data.pairs) {
    std::ranges::move(read_pair(object, tokenization_->data, where, findings), std::back_inserter(records));
  } else {
    records.push_back(read_record(object, tokenization_->data, kind, where, findings));
  }
  return records;
}

void ChunkEncoder::note_added_tokens() {
  if (spec_ == nullptr) return;
  std::vector<bool> seen(spec_->spellings.size());
  for (const FlaggedToken token : result_.tokens) {
    if (token_of(token) < std::ssize(seen)) seen[token_of(token)] = true;
  }
  for (const auto& [id, token] : spec_->added_tokens) {
    if (seen[id]) result_.findings.added_tokens.insert(id);
  }
}

/// The cache tells a pair only by its examples' order, so each answer must come to exactly one.
void ChunkEncoder::add_pair(const Record& chosen, const Record& rejected) {
  if (std::holds_alternative<LeftOut>(chosen)) return;
  const std::size_t first = result_.tokens.size();
  add_record(chosen);
  const std::size_t length = result_.tokens.size() - first;
  add_record(rejected);
  const auto both = std::span(result_.tokens).subspan(first);
  const auto examples = std::ranges::count_if(both, [](FlaggedToken token) { return (token & begins_flag) != 0; });
  if (length == 0 || length == both.size()) throw InputError("one of its sides is empty; mend or remove the line");
  if (examples != 2) {
    throw InputError(
        "an answer of several turns comes to several examples here, and a pair has two; move the earlier turns to the "
        "prompt, or leave data.split_turns out");
  }
  if (std::ranges::equal(both.first(length), both.subspan(length))) result_.findings.note(Finding::same_answers);
  result_.findings.longest_example = std::max(result_.findings.longest_example, std::ssize(both));
}

void ChunkEncoder::add_record(const Record& record) {
  const bool has_format = tokenization_->chat.is_given();
  if (const auto* document = std::get_if<Document>(&record)) {
    add_text(document->text, true, true);
  } else if (const auto* completion = std::get_if<Completion>(&record)) {
    result_.traits.bypassed_chat_format |= has_format;
    add_completion(*completion, false);
  } else if (const auto* conversation = std::get_if<Conversation>(&record)) {
    add_conversation(*conversation);
  } else if (const auto* ids = std::get_if<ReadyIds>(&record)) {
    add_ids(ids->tokens);
  } else if (const auto* instruction = std::get_if<Instruction>(&record)) {
    const std::vector<Turn>& turns = instruction->conversation.turns;
    if (has_format || turns.size() > 2 || !turns.back().reasoning.empty() || !instruction->conversation.tools.empty()) {
      return add_conversation(instruction->conversation);
    }
    result_.traits.used_alpaca_prompt = true;
    if (instruction->instruction.find("\n\n") != std::string::npos) result_.findings.note(Finding::broken_instruction);
    add_completion({alpaca_prompt(instruction->instruction, instruction->input), std::string(turns.back().text())},
                   true);
  }
}

void ChunkEncoder::add_text(std::string_view text, bool starts, bool ends) {
  tokens_.clear();
  if (starts) tokens_ = prefix_;
  encoder_.append(text, starts ? Place::start : Place::continued, tokens_);
  if (ends && tokenization_->eos) tokens_.push_back(*tokenization_->eos);
  const std::size_t first = result_.tokens.size();
  result_.tokens.insert(result_.tokens.end(), tokens_.begin(), tokens_.end());
  if (starts && !tokens_.empty()) result_.tokens[first] |= begins_flag;
}

/// A prompt that the user formatted may spell out special tokens. In `plain` text they stay text.
void ChunkEncoder::add_completion(const Completion& completion, bool plain) {
  ExampleText example{.text = completion.prompt + completion.answer, .takes_prefix = true, .keeps_prompt = true};
  example.answers.push_back({{completion.prompt.size(), example.text.size()}});
  if (plain) example.plain.push_back({0, example.text.size()});
  const Encoded encoded = encode_example(example);
  if (!prefix_.empty() && std::ranges::mismatch(prefix_, tokens_).in1 == prefix_.end()) {
    result_.findings.note(Finding::doubled_bos, spelling_of(prefix_.front()));
  }
  const std::size_t first = result_.tokens.size();
  add_example(example, encoded, tokenization_->eos);
  if (tokenization_->eos) check_end(std::span(result_.tokens).subspan(first), true);
}

void ChunkEncoder::add_conversation(const Conversation& conversation) {
  result_.traits.used_chat_format = true;
  const ChatFormat& chat = tokenization_->chat;
  Findings& findings = result_.findings;
  std::vector<ExampleText> examples = chat.write(conversation, tokenization_->data.split_turns, findings);
  Encoded encoded = encode_example(examples.front());
  if (!examples.front().keeps_prompt && !std::ranges::all_of(encoded.answers, &Encoder::Overlap::starts_cleanly)) {
    // An answer's first token is another after its prompt than within a history, so no one row can have both.
    findings.note(chat.is_by_role() ? Finding::split_at_prefix : Finding::prompt_differs);
    if (chat.is_by_role()) {
      examples = chat.write(conversation, true, findings);
      encoded = encode_example(examples.front());
    }
  }
  for (const ExampleText& example : examples) {
    if (&example != examples.data()) encoded = encode_example(example);
    add_example(example, encoded, std::nullopt);
    const std::span<const FlaggedToken> tokens = std::span(result_.tokens).last(tokens_.size());
    for (std::size_t i = 0; i < example.answers.size(); ++i)
      check_end(tokens.first(encoded.answers[i].end), example.answers[i].stops);
  }
}

/// Ready ids may be any cut of a text. Only those with a prompt are taken for an answer, which should end.
void ChunkEncoder::add_ids(std::span<const FlaggedToken> tokens) {
  const auto is_trained = [](FlaggedToken token) { return (token & trained_flag) != 0; };
  const std::size_t first = result_.tokens.size();
  result_.tokens.insert(result_.tokens.end(), tokens.begin(), tokens.end());
  finish_example(first);
  const auto is_blank = [&](FlaggedToken token) {
    return tokenization_->tokenizer.bytes_of(token_of(token)).find_first_not_of(" \n") == std::string::npos;
  };
  while (!tokens.empty() && (!is_trained(tokens.back()) || is_blank(tokens.back())))
    tokens = tokens.first(tokens.size() - 1);
  if (spec_ != nullptr && tokens.size() > 1 && !std::ranges::all_of(tokens.subspan(1), is_trained))
    check_end(tokens, true);
}

ChunkEncoder::Encoded ChunkEncoder::encode_example(const ExampleText& example) {
  const bool spells = tokenization_->data.special_tokens == SpecialTokens::text;
  const std::span<const Stretch> plain = spells ? example.plain : std::span<const Stretch>();
  std::vector<Stretch> wanted(example.answers.begin(), example.answers.end());
  if (example.generated) wanted.insert(wanted.end(), example.generated->begin(), example.generated->end());
  const std::string_view text = example.text;
  tokens_.clear();
  std::vector<Encoder::Overlap> found = encoder_.append_example(text, Place::start, plain, wanted, tokens_);
  if (example.keeps_prompt && !example.answers.empty() && !found.front().starts_cleanly) {
    const std::size_t cut = example.answers.front().begin;
    for (Stretch& stretch : wanted) stretch = {stretch.begin - cut, stretch.end - cut};
    tokens_.clear();
    encoder_.append_example(text.substr(0, cut), Place::start, within(plain, {0, cut}), {}, tokens_);
    found =
        encoder_.append_example(text.substr(cut), Place::continued, within(plain, {cut, text.size()}), wanted, tokens_);
  }
  for (const Token token : encoder_.take_spelled()) result_.findings.note(Finding::spelled_token, spelling_of(token));
  const auto marks = found.begin() + std::ssize(example.answers);
  return {{found.begin(), marks}, {example.generated ? marks : found.begin(), found.end()}};
}

void ChunkEncoder::add_example(const ExampleText& example, const Encoded& encoded, std::optional<Token> last) {
  std::vector<FlaggedToken>& into = result_.tokens;
  const std::size_t first = into.size();
  // Text that spells out its own BOS or EOS must not get a second one.
  const bool has_prefix = std::ranges::mismatch(prefix_, tokens_).in1 == prefix_.end();
  if (example.takes_prefix && !has_prefix) into.insert(into.end(), prefix_.begin(), prefix_.end());
  const std::size_t text_start = into.size();
  into.insert(into.end(), tokens_.begin(), tokens_.end());
  for (const Stretch stretch : encoded.trained) {
    for (std::size_t at = stretch.begin; at < stretch.end; ++at) into[text_start + at] |= trained_flag;
  }
  if (last) {
    const FlaggedToken end = static_cast<FlaggedToken>(*last) | trained_flag;
    if (into.size() == first || into.back() != end) into.push_back(end);
  }
  finish_example(first);
}

void ChunkEncoder::finish_example(std::size_t first) {
  const std::span<FlaggedToken> tokens = std::span(result_.tokens).subspan(first);
  if (tokens.empty()) return;
  tokens.front() |= begins_flag;
  Findings& findings = result_.findings;
  findings.longest_example = std::max(findings.longest_example, std::ssize(tokens));
  if (tokens.size() > 1 && token_of(tokens[0]) == token_of(tokens[1]) &&
      token_of(tokens[0]) == tokenization_->tokenizer.bos()) {
    findings.note(Finding::doubled_bos, spelling_of(token_of(tokens[0])));
  }
}

void ChunkEncoder::check_end(std::span<const FlaggedToken> through_answer, bool stops) {
  if (through_answer.empty()) return;
  Findings& findings = result_.findings;
  const Token end = token_of(through_answer.back());
  const bool is_mark = spec_ != nullptr && spec_->added_tokens.contains(end) &&
                       spec_->spellings[end].find_first_not_of(" \t\r\n") != std::string::npos;
  if (!is_mark) return findings.note(Finding::no_end_token);
  if ((through_answer.back() & trained_flag) == 0) findings.note(Finding::end_not_generated);
  if (!stops) return findings.note(Finding::end_differs, spelling_of(end));
  findings.end_tokens.insert(end);
  if (through_answer.size() > 1 && through_answer[through_answer.size() - 2] == through_answer.back()) {
    findings.note(Finding::doubled_end, spelling_of(end));
  }
}

std::string ChunkEncoder::spelling_of(Token token) const { return spec_->spellings.at(token); }

}  // namespace zt::data
