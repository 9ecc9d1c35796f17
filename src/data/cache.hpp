#pragma once

// Tokenized data on disk, found by its content. An entry appears whole or not at all, and is never changed.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "data/corpus.hpp"
#include "data/files/shard.hpp"
#include "data/packing.hpp"
#include "support/files.hpp"
#include "support/numbers.hpp"

struct XXH3_state_s;

namespace zt::data {

/// A 128-bit hash of all that is added.
class Digest {
 public:
  Digest();
  Digest& add_bytes(std::span<const std::byte> bytes);
  Digest& add(std::int64_t number);
  Digest& add(std::string_view text);
  /// Adds some of a file's bytes: all if they are at most `limit_bytes`, or else that many, from evenly spread places.
  Digest& add(const File& file, Range bytes, std::int64_t limit_bytes);
  using ReadAt = std::function<void(std::int64_t offset, std::span<std::byte> into)>;
  Digest& add(const ReadAt& read_at, Range bytes, std::int64_t limit_bytes);
  [[nodiscard]] std::string hex() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

/// What an entry records beside its payload, which is tokens, pieces or findings.
struct EntryFacts {
  IdWidth width = IdWidth::four;
  DataTraits traits;
  bool dated = false;  ///< A chat template wrote the day's date into it.
  bool lacks_eos = false;
  std::int64_t tokens = 0;
  std::int64_t largest_token = -1;
  std::int64_t file_of_largest = 0;
  PackingCounts packing;
};

struct CacheEntry {
  fs::path path;
  EntryFacts facts;
  std::int64_t payload_bytes = 0;  ///< The payload starts the file.
  std::string payload_hash;
};

using PayloadWriter = std::function<void(std::span<const std::byte>)>;

class Cache {
 public:
  /// A cache that is `read_only` writes nothing, and reads only a bounded amount.
  explicit Cache(bool read_only);

  /// The hash of a file's content. That of a large file is remembered until the file changes. A read-only cache gives
  /// nothing where it would have to read too much.
  std::optional<std::string> hash_of(const InputFile& file);

  /// The entry, if it is there and undamaged.
  std::optional<CacheEntry> find(const std::string& key);
  /// Of all processes that ask for a missing entry, one builds it while the others wait.
  CacheEntry find_or_build(const std::string& key, const std::function<EntryFacts(const PayloadWriter&)>& build);

 private:
  void make_folders() const;
  bool can_afford(std::int64_t bytes);

  fs::path folder_;
  bool read_only_;
  std::int64_t budget_bytes_;
};

}  // namespace zt::data
