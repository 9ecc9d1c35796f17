#include "data/preview.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "data/tokenizer/encoder.hpp"
#include "support/printable.hpp"

namespace zt::data {
namespace {

constexpr std::int32_t pytorch_no_label = -100;

struct ShownToken {
  Token id;
  bool trained;
};
using Example = std::vector<ShownToken>;

/// A row's positions before its padding.
std::size_t used_length(const Row& row) {
  std::size_t used = row.tokens.size();
  while (used > 0 && row.tokens[used - 1] == 0 && row.labels[used - 1] == no_label) --used;
  return used;
}

/// A token is trained if the position before it has it as its label. An example's last label is no input.
std::vector<Example> examples_of(const Row& row, std::size_t used) {
  std::vector<Example> examples;
  for (std::size_t at = 0; at < used; ++at) {
    const bool starts = row.positions[at] == 0;
    if (starts) examples.emplace_back();
    examples.back().push_back({row.tokens[at], !starts && row.labels[at - 1] != no_label});
    const bool ends = at + 1 == used || row.positions[at + 1] == 0;
    if (ends && row.labels[at] != no_label) examples.back().push_back({row.labels[at], true});
  }
  return examples;
}

std::string marked(std::string_view text, const PreviewStyle& style) {
  return style.colour ? fmt::format("\x1b[32m{}\x1b[0m", text) : fmt::format("\u27e6{}\u27e7", text);
}

/// Text that spells a special token is set apart from the token.
std::string shown_as_text(const std::string& bytes, const Tokenizer& tokenizer) {
  const std::string text = mend_utf8(bytes);
  std::string shown;
  std::size_t done = 0;
  for (const auto& [place, token] : find_spellings(tokenizer.spec(), text)) {
    if (!token->special) continue;
    shown += fmt::format("{}\u00ab{}\u00bb", text.substr(done, place.begin - done), token->content);
    done = place.end;
  }
  return printable(shown + text.substr(done));
}

std::string spelled_run(std::span<const ShownToken> run, const PreviewStyle& style) {
  std::string text;
  std::string plain;
  for (const ShownToken& token : run) {
    if (!style.tokenizer) {
      text += fmt::format("{}{}", text.empty() ? "" : " ", token.id);
    } else if (const std::string bytes = style.tokenizer->bytes_of(token.id); style.tokenizer->is_special(token.id)) {
      text += shown_as_text(std::exchange(plain, ""), *style.tokenizer);
      text += style.colour ? fmt::format("\x1b[1m{}\x1b[22m", printable(bytes)) : printable(bytes);
    } else {
      plain += bytes.empty() ? fmt::format("<id {}>", token.id) : bytes;
    }
  }
  return style.tokenizer ? text + shown_as_text(plain, *style.tokenizer) : text;
}

std::string spelled(const Example& example, const PreviewStyle& style) {
  std::string text;
  for (auto next = example.begin(); next != example.end();) {
    const auto end = std::ranges::find(next, example.end(), !next->trained, &ShownToken::trained);
    if (!style.tokenizer && !text.empty()) text += ' ';
    const std::string run = spelled_run({next, end}, style);
    text += next->trained ? marked(run, style) : run;
    next = end;
  }
  return text;
}

}  // namespace

std::string preview_legend(const PreviewStyle& style) {
  const bool has_special_tokens = style.tokenizer && !style.tokenizer->is_bytes();
  return "trained tokens look " + marked("like this", style) +
         (has_special_tokens ? ", and plain text that only spells a special token \u00ablike this\u00bb" : "");
}

std::string preview_text(std::int64_t sample, const Row& row, const PreviewStyle& style) {
  const std::size_t used = used_length(row);
  const std::vector<Example> examples = examples_of(row, used);
  const auto trained = std::ssize(row.labels) - std::ranges::count(row.labels, no_label);
  std::string text = fmt::format("== sample {}: {} of {} positions trained", sample, trained, row.tokens.size());
  if (examples.size() > 1) text += fmt::format(", {} examples", examples.size());
  if (used < row.tokens.size()) text += fmt::format(", {} of padding", row.tokens.size() - used);
  text += '\n';
  for (const Example& example : examples) {
    text += fmt::format("{}{}\n", &example == examples.data() ? "" : "-- next example\n", spelled(example, style));
  }
  return text;
}

std::string preview_json(std::int64_t sample, const Row& row) {
  std::vector<std::int32_t> labels(row.labels.begin(), row.labels.end());
  std::ranges::replace(labels, no_label, pytorch_no_label);
  return fmt::format(R"({{"sample": {}, "tokens": [{}], "labels": [{}], "positions": [{}]}})", sample,
                     fmt::join(row.tokens, ", "), fmt::join(labels, ", "), fmt::join(row.positions, ", "));
}

}  // namespace zt::data
