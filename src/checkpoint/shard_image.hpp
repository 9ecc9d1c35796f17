#pragma once

// Where a rank's pieces lie in one of its files.

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "checkpoint/manifest.hpp"

namespace zt {

/// Copies `within`, a range counted from the start of pieces[piece], to host memory of that piece's dtype.
/// It runs on the thread that called the Saver, and the copy must be complete when it returns.
using FillPiece = std::function<void(std::size_t piece, Range within, Elements into)>;

struct ShardImage {
  struct Place {
    std::size_t piece = 0;
    DType dtype = DType::f32;
    Range bytes;
  };

  /// Of those pieces that are frozen, or of the others.
  ShardImage(const std::vector<Piece>& pieces, bool frozen);

  /// The bytes that share a checksum.
  [[nodiscard]] Range block_at(std::int64_t start) const {
    return overlap({0, bytes}, {start, start + checksum_block_bytes});
  }
  /// Calls `visit` for what lies in `memory`, which holds a range of the file's bytes.
  void for_each_piece(Range range, std::span<std::byte> memory, const FillPiece& visit) const;
  /// Fills `into` with a range of the file's bytes.
  void fill(Range range, std::span<std::byte> into, const FillPiece& fill_piece) const;

  std::string header;
  std::vector<Place> places;  ///< In the file's order.
  std::int64_t bytes = 0;
};

}  // namespace zt
