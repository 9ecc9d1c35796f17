#pragma once

// Deals examples into rows.

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "config/config.hpp"
#include "data/token.hpp"

namespace zt::data {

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

/// Of pairs, `examples` counts those, and the truncated ones are left out.
struct PackingCounts {
  std::int64_t examples = 0;
  std::int64_t truncated = 0;
  std::int64_t label_free = 0;
  std::int64_t rows = 0;
};

class Packer {
 public:
  /// `place` is called for each piece, row by row. With `pairs`, each two examples stay together, whole.
  Packer(std::int64_t sequence_length, Packing packing, bool pairs, std::function<void(const Piece&)> place);

  /// Takes the next tokens of a part. An example may run on from one call into the next.
  void add(std::int64_t part, std::span<const FlaggedToken> tokens);
  PackingCounts finish();

 private:
  /// What goes into a row together.
  struct Item {
    Piece first;
    std::optional<Piece> second;
    std::int64_t row = 0;

    [[nodiscard]] std::int64_t positions() const {
      return std::int64_t{first.positions} + (second ? second->positions : 0);
    }
  };

  void end_example();
  void take_half_of_pair();
  void pack_waiting();
  [[nodiscard]] std::int64_t assign_in_order();
  [[nodiscard]] std::int64_t assign_tightly();

  std::int64_t sequence_length_;
  Packing packing_;
  bool pairs_;
  int items_per_row_;
  std::function<void(const Piece&)> place_;
  PackingCounts counts_;
  std::vector<Item> waiting_;
  std::optional<Piece> chosen_;  ///< Until its pair is whole.

  std::int64_t next_token_ = 0;
  Piece example_;
  std::int64_t example_tokens_ = 0;
  bool example_lost_labels_ = false;
};

}  // namespace zt::data
