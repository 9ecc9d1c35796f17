#include "data/tokenizer/encoder.hpp"

#include <algorithm>
#include <charconv>
#include <utility>

#include "support/text.hpp"

namespace zt::data {
namespace {

struct AddedMatch {
  Stretch stretch;
  Token id;
};

const AddedToken* longest_at_start(const AddedTokenSet& set, std::string_view text) {
  // The last spelling that sorts no later than the text is the answer, or else limits the answer's length.
  while (!text.empty()) {
    const auto after =
        std::upper_bound(set.tokens.begin(), set.tokens.end(), text,
                         [](std::string_view sought, const AddedToken& token) { return sought < token.content; });
    if (after == set.tokens.begin()) break;
    const AddedToken& before = *(after - 1);
    if (text.starts_with(before.content)) return &before;
    text = text.substr(0, std::ranges::mismatch(text, before.content).in1 - text.begin());
  }
  return nullptr;
}

bool is_word_character(char32_t code) {
  return code == '_' || class_of(code) == CharacterClass::letter || class_of(code) == CharacterClass::number;
}

bool touches_a_word(std::string_view text, Stretch stretch) {
  return (stretch.begin > 0 && is_word_character(last_character(text.substr(0, stretch.begin)).code)) ||
         (stretch.end < text.size() && is_word_character(first_character(text.substr(stretch.end)).code));
}

bool overlaps_any(Stretch stretch, std::span<const Stretch> others) {
  const auto next = std::ranges::upper_bound(others, stretch.begin, {}, &Stretch::end);
  return next != others.end() && next->begin < stretch.end;
}

Stretch take_in_spaces(std::string_view text, std::size_t from, Stretch stretch, const AddedToken& token) {
  while (token.strips_left && stretch.begin > from) {
    const Character before = last_character(text.substr(0, stretch.begin));
    if (!is_white_space(before.code)) break;
    stretch.begin -= before.size;
  }
  while (token.strips_right && stretch.end < text.size()) {
    const Character after = first_character(text.substr(stretch.end));
    if (!is_white_space(after.code)) break;
    stretch.end += after.size;
  }
  return stretch;
}

std::optional<AddedMatch> find_added(const AddedTokenSet& set, std::string_view text, std::size_t from,
                                     std::span<const Stretch> plain, std::set<Token>& spelled) {
  if (set.tokens.empty()) return std::nullopt;
  for (std::size_t at = from; at < text.size(); ++at) {
    if (!set.first_bytes[static_cast<unsigned char>(text[at])]) continue;
    const AddedToken* token = longest_at_start(set, text.substr(at));
    if (token == nullptr) continue;
    const Stretch stretch{at, at + token->content.size()};
    const bool stays_text = token->special && overlaps_any(stretch, plain);
    if (stays_text) spelled.insert(token->id);
    if (stays_text || (token->single_word && touches_a_word(text, stretch))) {
      at = stretch.end - 1;
      continue;
    }
    return AddedMatch{take_in_spaces(text, from, stretch, *token), token->id};
  }
  return std::nullopt;
}

bool splits_between(Split::Behavior behavior, bool previous_matched, bool next_matched) {
  switch (behavior) {
    case Split::Behavior::merged_with_previous:
      return previous_matched || !next_matched;
    case Split::Behavior::merged_with_next:
      return !previous_matched || next_matched;
    case Split::Behavior::contiguous:
      return previous_matched != next_matched;
    default:
      return true;
  }
}

/// The byte that a spelling such as <0x0A> stands for.
std::optional<char> fallback_byte(std::string_view spelling) {
  if (spelling.size() != 6 || !spelling.starts_with("<0x") || !spelling.ends_with('>')) return std::nullopt;
  unsigned char byte = 0;
  const char* end = &spelling[5];
  return std::from_chars(&spelling[3], end, byte, 16).ptr == end ? std::optional<char>(byte) : std::nullopt;
}

}  // namespace

std::vector<Stretch> within(std::span<const Stretch> stretches, Stretch window) {
  std::vector<Stretch> parts;
  for (auto next = std::ranges::upper_bound(stretches, window.begin, {}, &Stretch::end);
       next != stretches.end() && next->begin < window.end; ++next) {
    parts.push_back(
        {std::max(next->begin, window.begin) - window.begin, std::min(next->end, window.end) - window.begin});
  }
  return parts;
}

std::vector<std::pair<Stretch, const AddedToken*>> find_spellings(const TokenizerSpec* spec, std::string_view text) {
  std::vector<std::pair<Stretch, const AddedToken*>> all;
  if (spec == nullptr) return all;
  for (const auto& [id, token] : spec->added_tokens) {
    if (token.content.find_first_not_of(" \t\r\n") == std::string::npos) continue;
    for (std::size_t at = text.find(token.content); at != std::string_view::npos;
         at = text.find(token.content, at + 1)) {
      all.emplace_back(Stretch{at, at + token.content.size()}, &token);
    }
  }
  std::ranges::sort(all, {}, [](const auto& found) { return std::pair(found.first.begin, ~found.first.end); });
  std::size_t done = 0;
  std::erase_if(all, [&](const auto& found) {
    const bool overlaps = found.first.begin < done;
    if (!overlaps) done = found.first.end;
    return overlaps;
  });
  return all;
}

std::string normalize(std::span<const Normalizer> normalizers, std::string_view text, bool starts_piece,
                      const MatchScratch& scratch) {
  std::string normal(text);
  for (const Normalizer& step : normalizers) {
    if (const auto* form = std::get_if<NormalForm>(&step)) {
      normal = to_normal_form(normal, *form);
    } else if (const auto* replace = std::get_if<Replace>(&step)) {
      normal = replace->pattern.replace(normal, replace->with, scratch);
    } else if (starts_piece && !normal.empty()) {
      normal.insert(0, std::get<Prepend>(step).text);
    }
  }
  return normal;
}

Encoder::Encoder(const TokenizerSpec* spec) : spec_(spec) {
  if (spec != nullptr) words_.emplace(spec->model);
}

void Encoder::append(std::string_view text, Place place, std::vector<Token>& into) {
  append_original(text, place, {}, into);
}

std::vector<Encoder::Overlap> Encoder::append_example(std::string_view text, Place place,
                                                      std::span<const Stretch> plain, std::span<const Stretch> wanted,
                                                      std::vector<Token>& into) {
  std::vector<Anchor> anchors{{0, into.size()}};
  append_original(text, place, plain, into);
  anchors.insert(anchors.end(), anchors_.begin(), anchors_.end());
  // Normalizing and merging lose the offsets. The tokens that lie wholly before a byte are those that the text
  // would also start with if it ended there.
  std::vector<Token> shorter;
  const auto tokens_around = [&](std::size_t byte) {
    if (byte == text.size()) return Overlap{{into.size(), into.size()}};
    const Anchor anchor = *(std::ranges::upper_bound(anchors, byte, {}, &Anchor::byte) - 1);
    shorter.clear();
    append_original(text.substr(anchor.byte, byte - anchor.byte), anchor.byte == 0 ? place : Place::inner,
                    within(plain, {anchor.byte, byte}), shorter);
    const auto same = static_cast<std::size_t>(
        std::ranges::mismatch(shorter, std::span(into).subspan(anchor.token)).in1 - shorter.begin());
    const bool clean = same == shorter.size();
    return Overlap{{anchor.token + same, std::min(into.size(), anchor.token + same + (clean ? 0 : 1))}, clean};
  };
  std::vector<Overlap> found;
  for (const Stretch stretch : wanted) {
    Overlap& overlap = found.emplace_back(tokens_around(stretch.begin));
    overlap.end = stretch.begin == stretch.end ? overlap.begin : tokens_around(stretch.end).end;
  }
  return found;
}

void Encoder::append_original(std::string_view text, Place place, std::span<const Stretch> plain,
                              std::vector<Token>& into) {
  anchors_.clear();
  if (spec_ == nullptr) {
    for (const char byte : text) into.push_back(static_cast<unsigned char>(byte));
    return;
  }
  for (std::size_t done = 0; done < text.size(); place = Place::inner) {
    const std::optional<AddedMatch> match = find_added(spec_->in_original, text, done, plain, spelled_);
    const std::size_t end = match ? match->stretch.begin : text.size();
    if (end > done) append_between_added(text.substr(done, end - done), place, within(plain, {done, end}), into);
    if (!match) break;
    into.push_back(match->id);
    done = match->stretch.end;
    anchors_.push_back({done, into.size()});
  }
}

void Encoder::append_between_added(std::string_view text, Place place, std::span<const Stretch> plain,
                                   std::vector<Token>& into) {
  const auto normalized_start = [&](std::size_t size) {
    return normalize(spec_->normalizers, text.substr(0, size), place != Place::continued, scratch_);
  };
  const std::string normal = normalized_start(text.size());
  std::vector<Stretch> normal_plain;
  if (!plain.empty() && find_added(spec_->in_normalized, normal, 0, {}, spelled_)) {
    for (const Stretch stretch : plain) {
      normal_plain.push_back({normalized_start(stretch.begin).size(), normalized_start(stretch.end).size()});
    }
  }
  for (std::size_t done = 0; done < normal.size();) {
    const std::optional<AddedMatch> match = find_added(spec_->in_normalized, normal, done, normal_plain, spelled_);
    const std::size_t end = match ? match->stretch.begin : normal.size();
    pre_tokenize(0, std::string_view(normal).substr(done, end - done), done == 0 ? place : Place::inner, into);
    if (!match) break;
    into.push_back(match->id);
    done = match->stretch.end;
  }
}

void Encoder::pre_tokenize(std::size_t step, std::string_view text, Place place, std::vector<Token>& into) {
  if (text.empty() || !words_) return;
  if (step == spec_->pre_tokenizers.size()) {
    words_->append(text, into);
  } else if (const auto* marks = std::get_if<MarkSpaces>(&spec_->pre_tokenizers[step])) {
    std::string marked = replace_all(text, " ", marks->mark);
    const bool prefixes = marks->prefix == MarkSpaces::Prefix::always
                              ? place != Place::continued
                              : marks->prefix == MarkSpaces::Prefix::first && place == Place::start;
    if (prefixes && !marked.starts_with(marks->mark)) marked.insert(0, marks->mark);
    pre_tokenize(step + 1, marked, place, into);
  } else {
    split(step, text, place, into);
  }
}

void Encoder::split(std::size_t step, std::string_view text, Place place, std::vector<Token>& into) {
  const auto& rule = std::get<Split>(spec_->pre_tokenizers[step]);
  std::size_t piece_begin = 0;
  bool previous_matched = false;
  const auto end_piece = [&](std::size_t end) {
    if (rule.behavior != Split::Behavior::removed || !previous_matched) {
      pre_tokenize(step + 1, text.substr(piece_begin, end - piece_begin), piece_begin == 0 ? place : Place::inner,
                   into);
    }
    piece_begin = end;
  };
  const auto begin_part = [&](std::size_t begin, bool matched) {
    if (begin > 0 && splits_between(rule.behavior, previous_matched, matched != rule.invert)) end_piece(begin);
    previous_matched = matched != rule.invert;
  };
  std::size_t done = 0;
  while (const std::optional<Stretch> match = rule.pattern.find(text, done, scratch_)) {
    if (match->begin > done) begin_part(done, false);
    begin_part(match->begin, true);
    done = match->end;
  }
  if (done < text.size()) begin_part(done, false);
  end_piece(text.size());
}

std::string bytes_of_token(const TokenizerSpec& spec, Token token) {
  if (token < 0 || token >= std::ssize(spec.spellings)) return {};
  std::string text = spec.spellings[token];
  if (spec.decoding.byte_level) return bytes_of_spelling(text).value_or(text);
  if (const std::optional<char> byte = fallback_byte(text); byte && spec.decoding.byte_fallback) return {*byte};
  const MatchScratch scratch;
  for (const Replace& step : spec.decoding.replacements) text = step.pattern.replace(text, step.with, scratch);
  return text;
}

std::string decode_tokens(const TokenizerSpec& spec, std::span<const Token> tokens, bool skip_special) {
  std::string text;
  for (const Token token : tokens) {
    const auto added = spec.added_tokens.find(token);
    if (skip_special && added != spec.added_tokens.end() && added->second.special) continue;
    if (spec.decoding.separates_with_spaces && !text.empty()) text += ' ';
    text += bytes_of_token(spec, token);
  }
  if (spec.decoding.drops_first_space && text.starts_with(' ')) text.erase(0, 1);
  return mend_utf8(text);
}

}  // namespace zt::data
