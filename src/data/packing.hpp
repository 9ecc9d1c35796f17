#pragma once

// Deals examples into rows.

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "data/token.hpp"

namespace zt::data {

/// Attention on a GPU takes memory for each example, so a row takes no more than this.
inline constexpr int max_examples_per_row = 256;

enum class Packing : std::uint8_t {
  none,      ///< A row for each example, with labels or not.
  in_order,  ///< A row takes the next examples while they fit.
  tight,     ///< Among some thousands of neighbours, each example, longest first, joins the fullest row that it fits.
};

/// An example's place in a row. It is cached as it is.
struct Piece {
  std::int64_t row = 0;
  std::int64_t first_token = 0;  ///< Within its part.
  std::int64_t part = 0;
  std::int32_t positions = 0;  ///< One fewer than its tokens, of which the last is only a label.
  std::int32_t labels = 0;
};

struct PackingCounts {
  std::int64_t examples = 0;
  std::int64_t truncated = 0;
  std::int64_t label_free = 0;
  std::int64_t rows = 0;
};

class Packer {
 public:
  /// `place` is called for each piece, row by row.
  Packer(std::int64_t sequence_length, Packing packing, std::function<void(const Piece&)> place);

  /// Takes the next tokens of a part. An example may run on from one call into the next.
  void add(std::int64_t part, std::span<const FlaggedToken> tokens);
  PackingCounts finish();

 private:
  void end_example();
  void pack_waiting();
  [[nodiscard]] std::int64_t assign_in_order();
  [[nodiscard]] std::int64_t assign_tightly();

  std::int64_t sequence_length_;
  Packing packing_;
  std::function<void(const Piece&)> place_;
  PackingCounts counts_;
  std::vector<Piece> waiting_;

  std::int64_t next_token_ = 0;
  Piece example_;
  std::int64_t example_tokens_ = 0;
  bool example_lost_labels_ = false;
};

}  // namespace zt::data
