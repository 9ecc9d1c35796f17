#include "data/preview.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "data/tokenizer/unicode.hpp"
#include "support/printable.hpp"

namespace zt::data {
namespace {

constexpr std::int32_t pytorch_no_label = -100;

struct ShownToken {
  Token id;
  bool trained;
};
using Segment = std::vector<ShownToken>;

/// A row's positions before its padding.
std::size_t used_length(const Row& row) {
  std::size_t used = row.tokens.size();
  while (used > 0 && row.tokens[used - 1] == 0 && row.labels[used - 1] == no_label) --used;
  return used;
}

/// A token is trained if the position before it has it as its label. A segment's last label is no input.
std::vector<Segment> segments_of(const Row& row, std::size_t used) {
  std::vector<Segment> segments;
  for (std::size_t at = 0; at < used; ++at) {
    const bool starts = row.positions[at] == 0;
    if (starts) segments.emplace_back();
    segments.back().push_back({row.tokens[at], !starts && row.labels[at - 1] != no_label});
    const bool ends = at + 1 == used || row.positions[at + 1] == 0;
    if (ends && row.labels[at] != no_label) segments.back().push_back({row.labels[at], true});
  }
  return segments;
}

std::string marked(std::string_view text, const PreviewStyle& style) {
  return style.colour ? fmt::format("\x1b[32m{}\x1b[0m", text) : fmt::format("\u27e6{}\u27e7", text);
}

std::string spelled(const Segment& segment, const PreviewStyle& style) {
  std::string text;
  for (auto next = segment.begin(); next != segment.end();) {
    const bool trained = next->trained;
    if (!style.tokenizer && !text.empty()) text += ' ';
    std::string run;
    for (; next != segment.end() && next->trained == trained; ++next) {
      if (style.tokenizer) {
        const std::string bytes = style.tokenizer->bytes_of(next->id);
        run += bytes.empty() ? fmt::format("<id {}>", next->id) : bytes;
      } else {
        run += fmt::format("{}{}", run.empty() ? "" : " ", next->id);
      }
    }
    run = printable(mend_utf8(run));
    text += trained ? marked(run, style) : run;
  }
  return text;
}

}  // namespace

std::string preview_legend(const PreviewStyle& style) { return "trained tokens look " + marked("like this", style); }

std::string preview_text(std::int64_t sample, const Row& row, const PreviewStyle& style) {
  const std::size_t used = used_length(row);
  const std::vector<Segment> segments = segments_of(row, used);
  const auto trained = std::ssize(row.labels) - std::ranges::count(row.labels, no_label);
  std::string text = fmt::format("== sample {}: {} of {} positions trained", sample, trained, row.tokens.size());
  if (segments.size() > 1) text += fmt::format(", {} examples", segments.size());
  if (used < row.tokens.size()) text += fmt::format(", {} of padding", row.tokens.size() - used);
  text += '\n';
  for (const Segment& segment : segments) {
    text += fmt::format("{}{}\n", &segment == segments.data() ? "" : "-- next example\n", spelled(segment, style));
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
