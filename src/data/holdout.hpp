#pragma once

// data.validation_split. Which side something is on depends on its content alone, so duplicates stay together, and the
// sides outlast any change of seed, tokenizer or order.

#include <span>
#include <string>
#include <string_view>

#include "data/records/record.hpp"

namespace zt::data {

/// One side of the split.
struct Side {
  double held_out_share = 0;
  bool is_held_out = false;

  [[nodiscard]] bool is_all() const { return held_out_share == 0; }
  /// A record, or the two of a pair.
  [[nodiscard]] bool takes(std::span<const Record> records) const;
  /// This side's paragraphs of a plain text.
  [[nodiscard]] std::string paragraphs_of(std::string_view text) const;
  /// This side's stretch of a token file, whose end is held out.
  [[nodiscard]] Range stretch_of(std::int64_t tokens) const;
};

/// What a turn says, without ids and other fields beside that.
std::string content_of(const Turn& turn);

}  // namespace zt::data
