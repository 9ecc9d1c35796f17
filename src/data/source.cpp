#include "data/source.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "data/tokenizer/load.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace zt::data {
namespace {

/// Smaller files share a cache entry with their neighbours, so that thousands of them are not thousands of entries.
constexpr std::int64_t own_entry_bytes = 4 << 20;
/// A dry-run tokenizes about this much of a source, and at least the second amount of each file.
constexpr std::int64_t inspected_bytes = 4 << 20;
constexpr std::int64_t inspected_bytes_per_file = 16 << 10;
/// Token files are scanned for bad ids until this much is read; of the rest, only the start.
constexpr std::int64_t scanned_bytes = 1 << 30;
constexpr std::int64_t scanned_bytes_in_inspection = 64 << 20;
constexpr std::int64_t scanned_start_tokens = 32768;
/// Token files that are larger than this together are fingerprinted from samples, which the second amount bounds.
constexpr std::int64_t fingerprinted_bytes = 256 << 20;
constexpr std::int64_t fingerprint_sample_bytes = 32 << 20;
/// Tokens, or pieces, are read so many at a time.
constexpr std::int64_t block_size = 65536;

bool holds_examples(std::span<const InputFile> group) { return group.front().kind == FileKind::examples; }
bool holds_tokens(std::span<const InputFile> group) { return group.front().kind == FileKind::tokens; }

std::vector<std::span<const InputFile>> group_files(std::span<const InputFile> files) {
  const auto shares = [](const InputFile& file) {
    return file.kind != FileKind::tokens && file.size_bytes < own_entry_bytes;
  };
  std::vector<std::span<const InputFile>> groups;
  while (!files.empty()) {
    std::size_t count = 1;
    while (count < files.size() && shares(files.front()) && shares(files[count]) &&
           holds_examples(files.subspan(count)) == holds_examples(files)) {
      ++count;
    }
    groups.push_back(files.first(count));
    files = files.subspan(count);
  }
  return groups;
}

struct Amount {
  std::int64_t files = 0;
  std::int64_t bytes = 0;
};

Amount amount_of(std::span<const std::span<const InputFile>> groups, bool of_tokens) {
  Amount amount;
  for (const auto& group : groups) {
    if (holds_tokens(group) != of_tokens) continue;
    amount.files += std::ssize(group);
    for (const InputFile& file : group) amount.bytes += file.size_bytes;
  }
  return amount;
}

/// Finds the most examples in a row, among pieces that come row by row.
struct FullestRow {
  int examples = 0;
  std::int64_t row = -1;
  int in_row = 0;

  void add(const Piece& piece) {
    in_row = std::exchange(row, piece.row) == piece.row ? in_row + 1 : 1;
    examples = std::max(examples, in_row);
  }
};

/// Takes what a cache entry of pieces says.
void note_rows(const CacheEntry& entry, Source& source) {
  source.packing = entry.facts.packing;
  source.files.pieces = entry.path;
  source.files.piece_count = entry.payload_bytes / static_cast<std::int64_t>(sizeof(Piece));
  const File file(entry.path, File::Mode::read);
  FullestRow fullest;
  std::vector<Piece> pieces;
  for (std::int64_t first = 0; first < source.files.piece_count; first += block_size) {
    pieces.resize(std::min(block_size, source.files.piece_count - first));
    file.read_at(first * static_cast<std::int64_t>(sizeof(Piece)), std::as_writable_bytes(std::span(pieces)));
    for (const Piece& piece : pieces) fullest.add(piece);
  }
  source.examples_per_row = fullest.examples;
}

std::int64_t scaled(std::int64_t count, double scale) { return std::llround(static_cast<double>(count) * scale); }

}  // namespace

SourceOpener::SourceOpener(const DataConfig& data, const DataContext& context)
    : data_(&data),
      context_(&context),
      cache_(context.mode == DataMode::inspect),
      scan_budget_bytes_(context.mode == DataMode::inspect ? scanned_bytes_in_inspection : scanned_bytes) {}

/// Null for `bytes`. The files are parsed only if something has to be tokenized.
const TokenizerTexts* SourceOpener::tokenizer_texts() {
  const fs::path location = tokenizer_location(*data_, context_->model_folder);
  if (location.empty()) return nullptr;
  if (!texts_) texts_ = read_tokenizer_texts(location);
  return &*texts_;
}

const Tokenization& SourceOpener::tokenization() {
  if (!tokenization_) {
    const TokenizerTexts* texts = tokenizer_texts();
    tokenization_ =
        make_tokenization(texts == nullptr ? Tokenizer::bytes() : Tokenizer::parse(*texts), *data_, context_->eos_ids);
  }
  return *tokenization_;
}

std::optional<std::string> SourceOpener::key_of(Group group) {
  if (settings_hash_.empty()) {
    Digest settings;
    if (const TokenizerTexts* texts = tokenizer_texts()) {
      settings.add(texts->tokenizer.text).add(texts->settings.text).add(texts->special_tokens.text);
      settings.add(texts->model_config.text).add(texts->chat_template.text);
      for (const Token id : context_->eos_ids) settings.add(id);
    }
    settings_hash_ = settings.hex();
  }
  Digest key;
  key.add("tokens").add(settings_hash_);
  if (holds_examples(group)) {
    for (const auto& [role, format] : data_->chat) key.add(role).add(format.prefix).add(format.suffix);
    key.add(environment_variable("SOURCE_DATE_EPOCH").value_or(""));
  }
  for (const InputFile& file : group) {
    const std::optional<std::string> hash = cache_.hash_of(file);
    if (!hash) return std::nullopt;
    key.add(static_cast<std::int64_t>(file.kind)).add(*hash);
  }
  return key.hex();
}

std::string SourceOpener::key_of_rows(const Digest& example_hashes, Packing packing) const {
  return Digest()
      .add("rows")
      .add(example_hashes.hex())
      .add(data_->sequence_length)
      .add(static_cast<std::int64_t>(packing))
      .hex();
}

void SourceOpener::note_facts(Group group, const EntryFacts& facts, Source& source) const {
  if (facts.largest_token >= context_->vocab_size) {
    throw InputError(
        "{}: it tokenizes to id {}, outside the model's vocabulary of {}; raise model.vocab_size to the "
        "tokenizer's, or set data.tokenizer to the model's own",
        group[facts.file_of_largest].path.string(), facts.largest_token, context_->vocab_size);
  }
  (holds_examples(group) ? source.example_tokens : source.stream_tokens) += facts.tokens;
  source.traits.add(facts.traits);
  source.lacks_eos |= facts.lacks_eos;
}

/// `scale` becomes the ratio of the files' size to what was read of them.
EntryFacts SourceOpener::tokenize(Group group, std::int64_t look_bytes,
                                  const std::function<void(const TokenizedChunk&)>& take, double& scale) {
  EntryFacts facts;
  const std::int64_t read_bytes = tokenize_files(group, tokenization(), look_bytes, [&](const TokenizedChunk& chunk) {
    Token largest = -1;
    for (const FlaggedToken token : chunk.tokens) largest = std::max(largest, token_of(token));
    if (largest > facts.largest_token) {
      facts.largest_token = largest;
      facts.file_of_largest = static_cast<std::int64_t>(chunk.file);
    }
    facts.tokens += std::ssize(chunk.tokens);
    facts.traits.add(chunk.traits);
    take(chunk);
  });
  const std::int64_t all_bytes = amount_of({&group, 1}, false).bytes;
  scale =
      read_bytes > 0 && read_bytes < all_bytes ? static_cast<double>(all_bytes) / static_cast<double>(read_bytes) : 1;
  facts.dated = facts.traits.used_chat_format && tokenization().chat.writes_date();
  facts.lacks_eos = tokenization().lacks_eos() && !facts.traits.used_chat_format;
  return facts;
}

EntryFacts SourceOpener::build_entry(Group group, const PayloadWriter& write) {
  const Tokenizer& tokenizer = tokenization().tokenizer;
  IdWidth width = tokenizer.is_bytes() ? IdWidth::one : IdWidth::two;
  if (holds_examples(group) || tokenizer.vocab_size() > uint16_ids) width = IdWidth::four;
  const auto store = [&](const TokenizedChunk& chunk) {
    if (holds_examples(group)) {
      write(std::as_bytes(std::span(chunk.tokens)));
    } else {
      write(narrow_ids(chunk.tokens, width));
    }
  };
  double scale = 1;
  EntryFacts facts = tokenize(group, whole_files, store, scale);
  facts.width = width;
  return facts;
}

TokenFile SourceOpener::open_shard(const InputFile& file, Source& source) {
  std::optional<TokenDType> dtype = data_->token_dtype;
  if (!dtype && context_->vocab_size <= uint16_ids) dtype = TokenDType::uint16;
  TokenFile shard{file.path, read_shard_layout(file.path, dtype)};
  source.stream_tokens += shard.layout.tokens;
  source.has_headerless_file |= shard.layout.kind == ShardKind::headerless;
  if (context_->mode != DataMode::read) {
    const std::int64_t width = bytes_of(shard.layout.width);
    const std::int64_t count =
        std::min(shard.layout.tokens, std::max(scanned_start_tokens, scan_budget_bytes_ / width));
    check_ids(shard, count, context_->vocab_size);
    scan_budget_bytes_ -= count * width;
  }
  return shard;
}

void SourceOpener::pack(const Digest& example_hashes, Packing packing, Source& source) {
  const CacheEntry entry = cache_.find_or_build(key_of_rows(example_hashes, packing), [&](const PayloadWriter& write) {
    std::vector<Piece> pieces;
    const auto flush = [&] {
      write(std::as_bytes(std::span(pieces)));
      pieces.clear();
    };
    Packer packer(data_->sequence_length, packing, [&](const Piece& piece) { pieces.push_back(piece); });
    std::vector<FlaggedToken> block;
    for (std::int64_t part = 0; part < std::ssize(source.files.examples); ++part) {
      const TokenFile& examples = source.files.examples[part];
      const File file(examples.path, File::Mode::read);
      for (std::int64_t first = 0; first < examples.layout.tokens; first += block_size) {
        block.resize(std::min(block_size, examples.layout.tokens - first));
        file.read_at(first * bytes_of(IdWidth::four), std::as_writable_bytes(std::span(block)));
        packer.add(part, block);
        flush();
      }
    }
    const EntryFacts facts{.packing = packer.finish()};
    flush();
    return facts;
  });
  note_rows(entry, source);
}

void SourceOpener::open_groups(std::span<const Group> groups, Packing packing, Source& source) {
  const Amount shards = amount_of(groups, true);
  Digest fingerprint;
  Digest example_hashes;
  for (const Group group : groups) {
    if (holds_tokens(group)) {
      const TokenFile& shard = source.files.stream.emplace_back(open_shard(group.front(), source));
      const Range ids = Range{0, shard.layout.tokens * bytes_of(shard.layout.width)}.shifted(shard.layout.offset_bytes);
      const std::int64_t limit =
          shards.bytes <= fingerprinted_bytes ? ids.size() : fingerprint_sample_bytes / shards.files;
      fingerprint.add(shard.layout.tokens).add(File(shard.path, File::Mode::read), ids, limit);
      continue;
    }
    std::vector<FileStamp> stamps;
    for (const InputFile& file : group) stamps.emplace_back(file.path);
    const std::string key = key_of(group).value_or("");
    const CacheEntry entry = cache_.find_or_build(key, [&](const PayloadWriter& write) {
      const EntryFacts facts = build_entry(group, write);
      for (const FileStamp& stamp : stamps) stamp.require_unchanged();
      return facts;
    });
    note_facts(group, entry.facts, source);
    // A date in the text must not make a run's data another when it resumes on a later day.
    fingerprint.add(entry.facts.dated ? key : entry.payload_hash);
    if (holds_examples(group)) example_hashes.add(entry.payload_hash);
    (holds_examples(group) ? source.files.examples : source.files.stream)
        .push_back({entry.path, {.width = entry.facts.width, .tokens = entry.facts.tokens}});
  }
  if (!source.files.examples.empty()) pack(example_hashes, packing, source);
  source.fingerprint = fingerprint.hex();
}

/// Takes the counts of the examples from the cache, if they are all there.
bool SourceOpener::recall_examples(std::span<const Group> groups, Packing packing, Source& source) {
  Source recalled = source;
  Digest example_hashes;
  for (const Group group : groups) {
    if (!holds_examples(group)) continue;
    const std::optional<std::string> key = key_of(group);
    const std::optional<CacheEntry> entry = key ? cache_.find(*key) : std::nullopt;
    if (!entry) return false;
    note_facts(group, entry->facts, recalled);
    example_hashes.add(entry->payload_hash);
  }
  const std::optional<CacheEntry> rows = cache_.find(key_of_rows(example_hashes, packing));
  if (!rows) return false;
  note_rows(*rows, recalled);
  source = std::move(recalled);
  return true;
}

void SourceOpener::inspect_groups(std::span<const Group> groups, Packing packing, Source& source) {
  const Amount text = amount_of(groups, false);
  // Compressed files can hold much more than their size says.
  const std::int64_t look_bytes = text.bytes <= inspected_bytes
                                      ? 4 * inspected_bytes
                                      : std::max(inspected_bytes_per_file, inspected_bytes / text.files);
  const bool examples_known = recall_examples(groups, packing, source);
  FullestRow fullest;
  Packer packer(data_->sequence_length, packing, [&](const Piece& piece) { fullest.add(piece); });
  std::int64_t packed_tokens = 0;
  for (const Group group : groups) {
    if (holds_tokens(group)) open_shard(group.front(), source);
    if (holds_tokens(group) || (holds_examples(group) && examples_known)) continue;
    const std::optional<std::string> key = holds_examples(group) ? std::nullopt : key_of(group);
    if (const std::optional<CacheEntry> entry = key ? cache_.find(*key) : std::nullopt) {
      note_facts(group, entry->facts, source);
      continue;
    }
    const auto take = [&](const TokenizedChunk& chunk) {
      if (!holds_examples(group)) return;
      packer.add(0, chunk.tokens);
      packed_tokens += std::ssize(chunk.tokens);
    };
    double scale = 1;
    EntryFacts facts = tokenize(group, look_bytes, take, scale);
    facts.tokens = scaled(facts.tokens, scale);
    source.estimated |= scale != 1;
    note_facts(group, facts, source);
  }
  if (packed_tokens == 0) return;
  const PackingCounts seen = packer.finish();
  const double scale = static_cast<double>(source.example_tokens) / static_cast<double>(packed_tokens);
  source.packing = {scaled(seen.examples, scale), scaled(seen.truncated, scale), scaled(seen.label_free, scale),
                    scaled(seen.rows, scale)};
  source.examples_per_row = scale != 1 && packing != Packing::none ? max_examples_per_row : fullest.examples;
}

Source SourceOpener::open(std::span<const InputFile> files, Packing packing) {
  const std::vector<Group> groups = group_files(files);
  Source source;
  if (context_->mode == DataMode::inspect) {
    inspect_groups(groups, packing, source);
  } else {
    open_groups(groups, packing, source);
  }
  return source;
}

}  // namespace zt::data
