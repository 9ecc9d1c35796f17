#pragma once

// Turns a list of files into rows, through the cache.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/cache.hpp"
#include "data/dataset.hpp"
#include "data/rows.hpp"
#include "data/tokenizer/spec.hpp"

namespace zt::data {

/// Files that form one token stream and one list of examples. In DataMode::inspect, only the counts are filled in.
struct Source {
  Rows::Files files;
  std::string fingerprint;
  std::int64_t stream_tokens = 0;
  std::int64_t example_tokens = 0;
  PackingCounts packing;
  int examples_per_row = 0;  ///< As in DataSummary.
  bool estimated = false;
  DataTraits traits;
  Findings findings;
  bool lacks_eos = false;
  bool has_headerless_file = false;
};

class SourceOpener {
 public:
  /// Without `has_text`, a tokenizer serves only for checks, and need not be there.
  SourceOpener(const Config& config, const DataContext& context, bool has_text);

  Source open(std::span<const InputFile> files, Packing packing, Side side);

 private:
  using Group = std::span<const InputFile>;

  struct Tokenized {
    EntryFacts facts;
    Findings findings;
    double scale = 1;  ///< The ratio of the files' size to what was read of them.
  };

  const TokenizerTexts* tokenizer_texts();
  const Tokenization& tokenization();
  std::optional<std::string> key_of_input(Group group);
  std::optional<std::string> key_of(Group group);
  [[nodiscard]] std::string key_of_rows(const Digest& example_hashes, Packing packing) const;
  void note_facts(Group group, const EntryFacts& facts, Findings findings, Source& source) const;
  Tokenized tokenize(Group group, std::int64_t look_bytes, const std::function<void(const TokenizedChunk&)>& take);
  Tokenized build_entry(Group group, const PayloadWriter& write);
  Findings findings_of(Group group, const std::string& key, std::optional<Findings> fresh);
  std::optional<std::pair<CacheEntry, Findings>> recall(Group group);
  void find_boundaries(TokenFile& shard);
  TokenFile open_shard(const InputFile& file, Source& source);
  void pack(const Digest& example_hashes, Packing packing, Source& source);
  void open_groups(std::span<const Group> groups, Packing packing, Source& source);
  bool recall_examples(std::span<const Group> groups, Packing packing, Source& source);
  void inspect_groups(std::span<const Group> groups, Packing packing, Source& source);

  const Config* config_;
  const DataConfig* data_;
  const DataContext* context_;
  bool has_text_;
  Side side_;  ///< Of the source that is being opened.
  Cache cache_;
  std::int64_t scan_budget_bytes_;
  std::optional<TokenizerTexts> texts_;
  std::string settings_hash_;
  std::optional<Tokenization> tokenization_;
};

}  // namespace zt::data
