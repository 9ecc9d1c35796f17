#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "data/files/shard.hpp"
#include "data/token.hpp"
#include "support/files.hpp"
#include "support/unfinished.hpp"

namespace zt::data {

/// Writes Megatron's .bin and .idx in constant memory. The pair appears whole or not at all, and replaces nothing.
class ShardWriter {
 public:
  /// `shard` is the .bin. One that exists, or that cannot be written, is an InputError.
  ShardWriter(const fs::path& shard, std::int64_t vocab_size);

  /// A document may run on from one call into the next.
  void add(std::span<const FlaggedToken> tokens);
  void publish();

  [[nodiscard]] std::int64_t tokens() const { return tokens_; }
  [[nodiscard]] std::int64_t documents() const { return documents_; }

 private:
  void note_starts();
  void write_index() const;

  fs::path shard_;
  IdWidth width_;
  File ids_;
  std::array<Unfinished, 3> unfinished_;  ///< After the lock that `ids_` takes, so that they are ours.
  File starts_;                           ///< The first token of each document, and then the end.
  std::vector<std::int64_t> new_starts_;
  std::int64_t tokens_ = 0;
  std::int64_t documents_ = 0;
};

}  // namespace zt::data
