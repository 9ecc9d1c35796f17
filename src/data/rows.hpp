#pragma once

// The rows of one source, in file order, read from mapped files.

#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "data/dataset.hpp"
#include "data/files/held_file.hpp"
#include "data/files/shard.hpp"
#include "data/packing.hpp"
#include "support/files.hpp"

namespace zt::data {

/// How a file tells where its documents start.
enum class Boundaries : std::uint8_t { ignored, flagged, indexed, before_delimiter, after_delimiter };

/// A file of ids: a shard, or an entry of the cache.
struct TokenFile {
  fs::path path;
  ShardLayout layout;
  Boundaries boundaries = Boundaries::ignored;
  Token delimiter = 0;
  std::int64_t skipped_tokens = 0;  ///< Before those that `layout` describes.
};

/// Reads the first `count` ids of a file, and throws as Rows::read would if one is outside the vocabulary.
void check_ids(const TokenFile& file, std::int64_t count, std::int64_t vocab_size);

/// How many rows a stream of tokens makes. Only validation has a last partial row.
std::int64_t stream_rows(std::int64_t tokens, std::int64_t sequence_length, bool with_partial_row);

/// Makes the positions of a row from `first` on a segment without labels.
void pad_row(const Row& row, std::int64_t first);

/// The rows of the token stream, and then those of the examples.
class Rows {
 public:
  struct Files {
    std::vector<TokenFile> stream;
    std::vector<TokenFile> examples;  ///< Of FlaggedTokens, by Piece::part.
    fs::path pieces;                  ///< Starts with `piece_count` Pieces.
    std::int64_t piece_count = 0;
  };

  Rows(Files files, std::int64_t sequence_length, std::int64_t vocab_size, bool with_partial_row);

  [[nodiscard]] std::int64_t count() const { return stream_rows_ + example_rows_; }
  void read(std::int64_t index, const Row& row) const;
  [[nodiscard]] std::int64_t label_count(std::int64_t index) const;
  [[nodiscard]] std::int64_t padding(std::int64_t index) const;
  /// Of examples that were packed as pairs.
  [[nodiscard]] std::int64_t pair_count() const { return files_.piece_count / 2; }
  [[nodiscard]] std::vector<PairPlace> pairs(std::int64_t index) const;
  /// The most documents that a row will have. Where not all rows can be looked at, it leaves room, and holds rows to
  /// that.
  int limit_documents_per_row();

 private:
  const HeldFile* hold(const fs::path& path, std::int64_t least_bytes);
  /// Also sets `marks`, unless it is empty, to 0 where a document starts.
  void read_stream(std::int64_t first, std::span<std::int32_t> into, std::span<std::int32_t> marks) const;
  void count_positions(std::span<std::int32_t> marks) const;
  void read_examples(std::span<const Piece> pieces, const Row& row) const;
  /// `first`, if given, gets the number of the first of them.
  std::vector<Piece> pieces_of(std::int64_t index, std::int64_t* first = nullptr) const;

  Files files_;
  std::int64_t sequence_length_;
  std::int64_t vocab_size_;
  std::vector<std::unique_ptr<HeldFile>> held_;
  std::vector<const HeldFile*> stream_;
  std::vector<const HeldFile*> indexes_;  ///< Beside each of stream_; null unless its boundaries are there.
  std::int64_t most_documents_ = std::numeric_limits<std::int64_t>::max();
  std::vector<std::int64_t> stream_starts_{0};  ///< Each file's first token, and then the end.
  std::int64_t stream_rows_ = 0;
  std::vector<const HeldFile*> examples_;
  const HeldFile* pieces_ = nullptr;
  std::int64_t example_rows_ = 0;
};

}  // namespace zt::data
