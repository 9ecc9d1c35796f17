#include "data/holdout.hpp"

#include <xxhash.h>

#include <algorithm>
#include <cmath>

namespace zt::data {
namespace {

/// Where a text has no blank lines, a paragraph ends with the line that takes it past this.
constexpr std::size_t paragraph_bytes = 2048;

bool falls_on(const Side& side, std::string_view content) {
  const double place = std::ldexp(static_cast<double>(XXH3_64bits(content.data(), content.size()) >> 11U), -53);
  return (place < side.held_out_share) == side.is_held_out;
}

std::string content_of(const Document& document) { return document.text; }
std::string content_of(const Completion& completion) { return completion.prompt + completion.answer; }
std::string content_of(const LeftOut& /*nothing*/) { return {}; }

std::string content_of(const Conversation& conversation) {
  std::string content;
  for (const Turn& turn : conversation.turns) content += data::content_of(turn);
  return content;
}

std::string content_of(const Instruction& instruction) { return content_of(instruction.conversation); }

std::string content_of(const ReadyIds& ids) {
  std::string content;
  for (const FlaggedToken token : ids.tokens) content += std::to_string(token_of(token)) + ' ';
  return content;
}

}  // namespace

std::string content_of(const Turn& turn) {
  std::string content = turn.role + '\n' + turn.reasoning + '\n' + std::string(turn.text()) + '\n';
  for (const ToolCall& call : turn.calls) {
    for (const jinja::Field& field : call.function) content += to_text(field.value).bytes + '\n';
  }
  return content;
}

bool Side::takes(std::span<const Record> records) const {
  std::string content;
  for (const Record& record : records) content += std::visit([](const auto& kind) { return content_of(kind); }, record);
  return falls_on(*this, content);
}

std::string Side::paragraphs_of(std::string_view text) const {
  std::string kept;
  while (!text.empty()) {
    const std::size_t end =
        std::min(text.substr(0, paragraph_bytes + 1).find("\n\n"), text.find('\n', paragraph_bytes));
    const std::size_t next = std::min(text.find_first_not_of('\n', end), text.size());
    if (falls_on(*this, text.substr(0, std::min(end, text.find_last_not_of('\n') + 1)))) kept += text.substr(0, next);
    text.remove_prefix(next);
  }
  return kept;
}

Range Side::stretch_of(std::int64_t tokens) const {
  if (is_all()) return {0, tokens};
  const std::int64_t border = tokens - std::llround(held_out_share * static_cast<double>(tokens));
  return is_held_out ? Range{border, tokens} : Range{0, border};
}

}  // namespace zt::data
