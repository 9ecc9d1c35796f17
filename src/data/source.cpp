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
/// Where only some of a source is tokenized, it is at least this much of each file.
constexpr std::int64_t inspected_bytes_per_file = 16 << 10;
/// Token files are scanned for bad ids until this much is read; of the rest, only the start.
constexpr std::int64_t scanned_bytes = 1 << 30;
constexpr std::int64_t scanned_bytes_in_inspection = 64 << 20;
constexpr std::int64_t scanned_start_tokens = 32768;
/// Token files that are larger than this together are fingerprinted from samples, which the second amount bounds.
constexpr std::int64_t fingerprinted_bytes = 256 << 20;
constexpr std::int64_t fingerprint_sample_bytes = 32 << 20;
/// It changes whenever the same records and settings give other examples, or other findings.
constexpr std::int64_t examples_revision = 2;
/// Tokens, or pieces, are read so many at a time.
constexpr std::int64_t block_size = 65536;

bool holds_examples(std::span<const InputFile> group) { return group.front().holds_examples(); }
bool holds_tokens(std::span<const InputFile> group) { return group.front().kind == FileKind::tokens; }

bool has_records(std::span<const InputFile> group) {
  return std::ranges::any_of(group, [](const InputFile& file) { return file.kind != FileKind::text; });
}

std::string key_of_findings(const std::string& key) { return Digest().add("findings").add(key).hex(); }

Findings read_findings(const CacheEntry& entry) {
  std::string json(entry.payload_bytes, '\0');
  File(entry.path, File::Mode::read).read_at(0, std::as_writable_bytes(std::span(json)));
  return Findings::from_json(json);
}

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

SourceOpener::SourceOpener(const Config& config, const DataContext& context, bool has_text)
    : config_(&config),
      data_(&config.data),
      context_(&context),
      has_text_(has_text),
      cache_(context.mode == DataMode::inspect),
      scan_budget_bytes_(context.mode == DataMode::inspect ? scanned_bytes_in_inspection : scanned_bytes) {}

/// Null for `bytes`. The files are parsed only if something has to be tokenized.
const TokenizerTexts* SourceOpener::tokenizer_texts() {
  try {
    if (!texts_) texts_ = read_run_tokenizer(*data_, context_->model_folder);
  } catch (const InputError&) {
    if (has_text_) throw;
  }
  return texts_ ? &*texts_ : nullptr;
}

const Tokenization& SourceOpener::tokenization() {
  if (!tokenization_) {
    Tokenizer tokenizer = Tokenizer::bytes();
    try {
      if (const TokenizerTexts* texts = tokenizer_texts()) tokenizer = Tokenizer::parse(*texts);
    } catch (const InputError&) {
      if (has_text_) throw;
    }
    tokenization_.emplace(tokenizer, *data_, context_->eos_ids);
  }
  tokenization_->side = side_;
  return *tokenization_;
}

/// Of the files and of the settings that matter to them. A setting at its default adds nothing, so keys outlive
/// versions.
std::optional<std::string> SourceOpener::key_of_input(Group group) {
  if (settings_hash_.empty()) {
    Digest settings;
    if (const TokenizerTexts* texts = tokenizer_texts()) {
      settings.add(texts->tokenizer.text).add(texts->settings.text).add(texts->special_tokens.text);
      settings.add(texts->model_config.text).add(texts->chat_template.text);
      for (const Token id : context_->eos_ids) settings.add(id);
      for (const AddedToken& token : texts->new_tokens) settings.add(token.content).add(token.special ? "special" : "");
    }
    settings_hash_ = settings.hex();
  }
  Digest key;
  key.add("tokens").add(settings_hash_);
  if (!side_.is_all()) key.add(side_.is_held_out ? "held out" : "kept").add(fmt::to_string(side_.held_out_share));
  if (data_->pairs) key.add("pairs");
  if (holds_examples(group)) {
    for (const auto& [role, format] : data_->chat) key.add(role).add(format.prefix).add(format.suffix);
    key.add(environment_variable("SOURCE_DATE_EPOCH").value_or(""));
    if (!data_->chat_template.empty()) key.add("template").add(read_given_template(*data_).text);
    if (texts_ && !texts_->tool_template.text.empty()) key.add("tools").add(texts_->tool_template.text);
    if (data_->special_tokens == SpecialTokens::tokens) key.add("special tokens");
    if (data_->split_turns) key.add("split turns");
  } else if (data_->separate_documents) {
    key.add("separate documents");
  }
  if (has_records(group)) {
    for (const auto& [ours, theirs] : data_->columns) key.add(ours).add(theirs);
    for (const std::string& name : data_->ignore_fields) key.add("ignore").add(name);
  }
  for (const InputFile& file : group) {
    const std::optional<std::string> hash = cache_.hash_of(file);
    if (!hash) return std::nullopt;
    key.add(static_cast<std::int64_t>(file.kind)).add(*hash);
    if (file.container != Container::plain) key.add(static_cast<std::int64_t>(file.container));
  }
  return key.hex();
}

std::optional<std::string> SourceOpener::key_of(Group group) {
  const std::optional<std::string> key = key_of_input(group);
  return key && holds_examples(group) ? Digest().add(*key).add(examples_revision).hex() : key;
}

std::string SourceOpener::key_of_rows(const Digest& example_hashes, Packing packing) const {
  return Digest()
      .add(data_->pairs ? "rows of pairs" : "rows")
      .add(example_hashes.hex())
      .add(data_->sequence_length)
      .add(static_cast<std::int64_t>(packing))
      .hex();
}

void SourceOpener::note_facts(Group group, const EntryFacts& facts, Findings findings, Source& source) const {
  if (facts.largest_token >= context_->vocab_size) {
    throw InputError(
        "{}: it tokenizes to id {}, outside the model's vocabulary of {}; raise model.vocab_size to the "
        "tokenizer's, or set data.tokenizer to the model's own",
        group[facts.file_of_largest].path.string(), facts.largest_token, context_->vocab_size);
  }
  (holds_examples(group) ? source.example_tokens : source.stream_tokens) += facts.tokens;
  source.traits.add(facts.traits);
  std::vector<std::string> names;
  for (const InputFile& file : group) names.push_back(file.path.string());
  findings.name_files(names);
  source.findings.add(findings);
  source.lacks_eos |= facts.lacks_eos;
}

SourceOpener::Tokenized SourceOpener::tokenize(Group group, std::int64_t look_bytes,
                                               const std::function<void(const TokenizedChunk&)>& take) {
  Tokenized result;
  EntryFacts& facts = result.facts;
  const std::int64_t read_bytes = tokenize_files(group, tokenization(), look_bytes, [&](const TokenizedChunk& chunk) {
    Token largest = -1;
    for (const FlaggedToken token : chunk.tokens) largest = std::max(largest, token_of(token));
    if (largest > facts.largest_token) {
      facts.largest_token = largest;
      facts.file_of_largest = static_cast<std::int64_t>(chunk.file);
    }
    facts.tokens += std::ssize(chunk.tokens);
    facts.traits.add(chunk.traits);
    result.findings.add(chunk.findings);
    take(chunk);
  });
  const std::int64_t all_bytes = amount_of({&group, 1}, false).bytes;
  result.scale =
      read_bytes > 0 && read_bytes < all_bytes ? static_cast<double>(all_bytes) / static_cast<double>(read_bytes) : 1;
  facts.dated = facts.traits.used_chat_format && tokenization().chat.writes_date();
  facts.lacks_eos = tokenization().lacks_eos() && !facts.traits.used_chat_format && has_text_;
  return result;
}

SourceOpener::Tokenized SourceOpener::build_entry(Group group, const PayloadWriter& write) {
  const Tokenizer& tokenizer = tokenization().tokenizer;
  IdWidth width = tokenizer.is_bytes() ? IdWidth::one : IdWidth::two;
  const bool keeps_flags = holds_examples(group) || data_->separate_documents;
  if (keeps_flags || tokenizer.vocab_size() > uint16_ids) width = IdWidth::four;
  const auto store = [&](const TokenizedChunk& chunk) {
    if (keeps_flags) {
      write(std::as_bytes(std::span(chunk.tokens)));
    } else {
      write(narrow_ids(chunk.tokens, width));
    }
  };
  Tokenized result = tokenize(group, whole_files, store);
  result.facts.width = width;
  return result;
}

/// They have an entry of their own. Where that is gone, and the tokens are not, a sample will do for documents.
Findings SourceOpener::findings_of(Group group, const std::string& key, std::optional<Findings> fresh) {
  return read_findings(cache_.find_or_build(key_of_findings(key), [&](const PayloadWriter& write) {
    if (!fresh)
      fresh =
          tokenize(group, holds_examples(group) ? whole_files : inspected_bytes_per_file, [](const TokenizedChunk&) {
          }).findings;
    const std::string json = fresh->to_json();
    write(std::as_bytes(std::span(json)));
    return EntryFacts{};
  }));
}

std::optional<std::pair<CacheEntry, Findings>> SourceOpener::recall(Group group) {
  const std::optional<std::string> key = key_of(group);
  const std::optional<CacheEntry> tokens = key ? cache_.find(*key) : std::nullopt;
  if (!key || !tokens) return std::nullopt;
  if (!has_records(group)) return std::pair(*tokens, Findings());
  const std::optional<CacheEntry> findings = cache_.find(key_of_findings(*key));
  return findings ? std::optional(std::pair(*tokens, read_findings(*findings))) : std::nullopt;
}

/// llm.c puts a token before each document: GPT-2's end of text, or Llama 3's BOS.
void SourceOpener::find_boundaries(TokenFile& shard) {
  constexpr Token gpt2_delimiter = 50256;
  constexpr Token llama3_delimiter = 128000;
  if (shard.layout.kind == ShardKind::megatron) {
    shard.boundaries = Boundaries::indexed;
  } else if (shard.layout.kind == ShardKind::llm_c) {
    shard.boundaries = Boundaries::before_delimiter;
    shard.delimiter = shard.layout.width == IdWidth::two ? gpt2_delimiter : llama3_delimiter;
  } else {
    // A random start has its family's EOS unless it is given another, which says nothing of these files.
    const bool given = config_->model.keys.contains("eos_token_id");
    std::optional<Token> eos = given ? std::nullopt : tokenization().eos;
    if (!eos && (given || !config_->model.from.empty()) && !context_->eos_ids.empty()) eos = context_->eos_ids.front();
    if (!eos) {
      throw InputError("{}: data.separate_documents needs the token that ends its documents; set model.eos_token_id",
                       shard.path.string());
    }
    shard.boundaries = Boundaries::after_delimiter;
    shard.delimiter = *eos;
  }
}

TokenFile SourceOpener::open_shard(const InputFile& file, Source& source) {
  std::optional<TokenDType> dtype = data_->token_dtype;
  if (!dtype && context_->vocab_size <= uint16_ids) dtype = TokenDType::uint16;
  TokenFile shard{file.path, read_shard_layout(file.path, dtype)};
  const Range own = side_.stretch_of(shard.layout.tokens);
  shard.skipped_tokens = own.begin;
  shard.layout.offset_bytes += own.begin * bytes_of(shard.layout.width);
  shard.layout.tokens = own.size();
  if (data_->separate_documents) find_boundaries(shard);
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
    Packer packer(data_->sequence_length, packing, data_->pairs, [&](const Piece& piece) { pieces.push_back(piece); });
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
    std::optional<Findings> fresh;
    const CacheEntry entry = cache_.find_or_build(key, [&](const PayloadWriter& write) {
      const Tokenized built = build_entry(group, write);
      for (const FileStamp& stamp : stamps) stamp.require_unchanged();
      // Before the tokens, so that a process that waits for those finds both.
      if (has_records(group)) fresh = findings_of(group, key, built.findings);
      return built.facts;
    });
    const Findings findings = has_records(group) ? findings_of(group, key, fresh) : Findings();
    note_facts(group, entry.facts, findings, source);
    // A date in the text must not make a run's data another when it resumes on a later day.
    fingerprint.add(entry.facts.dated ? (findings.corrected ? key : key_of_input(group).value_or(""))
                                      : entry.payload_hash);
    if (holds_examples(group)) example_hashes.add(entry.payload_hash);
    (holds_examples(group) ? source.files.examples : source.files.stream)
        .push_back({entry.path,
                    {.width = entry.facts.width, .tokens = entry.facts.tokens},
                    data_->separate_documents ? Boundaries::flagged : Boundaries::ignored});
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
    const auto known = recall(group);
    if (!known) return false;
    note_facts(group, known->first.facts, known->second, recalled);
    example_hashes.add(known->first.payload_hash);
  }
  const std::optional<CacheEntry> rows = cache_.find(key_of_rows(example_hashes, packing));
  if (!rows) return false;
  note_rows(*rows, recalled);
  source = std::move(recalled);
  return true;
}

void SourceOpener::inspect_groups(std::span<const Group> groups, Packing packing, Source& source) {
  const Amount text = amount_of(groups, false);
  const std::int64_t inspected_bytes = context_->inspected_bytes;
  // Compressed files can hold much more than their size says.
  const std::int64_t look_bytes = text.bytes <= inspected_bytes
                                      ? 4 * inspected_bytes
                                      : std::max(inspected_bytes_per_file, inspected_bytes / text.files);
  const bool examples_known = recall_examples(groups, packing, source);
  FullestRow fullest;
  Packer packer(data_->sequence_length, packing, data_->pairs, [&](const Piece& piece) { fullest.add(piece); });
  std::int64_t packed_tokens = 0;
  for (const Group group : groups) {
    if (holds_tokens(group)) open_shard(group.front(), source);
    if (holds_tokens(group) || (holds_examples(group) && examples_known)) continue;
    if (const auto known = holds_examples(group) ? std::nullopt : recall(group)) {
      note_facts(group, known->first.facts, known->second, source);
      continue;
    }
    const auto take = [&](const TokenizedChunk& chunk) {
      if (!holds_examples(group)) return;
      packer.add(0, chunk.tokens);
      packed_tokens += std::ssize(chunk.tokens);
    };
    Tokenized seen = tokenize(group, look_bytes, take);
    seen.facts.tokens = scaled(seen.facts.tokens, seen.scale);
    source.estimated |= seen.scale != 1;
    note_facts(group, seen.facts, seen.findings, source);
  }
  if (packed_tokens == 0) return;
  const PackingCounts seen = packer.finish();
  const double scale = static_cast<double>(source.example_tokens) / static_cast<double>(packed_tokens);
  source.packing = {scaled(seen.examples, scale), scaled(seen.truncated, scale), scaled(seen.label_free, scale),
                    scaled(seen.rows, scale)};
  source.examples_per_row = scale != 1 && packing != Packing::none ? max_examples_per_row : fullest.examples;
}

Source SourceOpener::open(std::span<const InputFile> files, Packing packing, Side side) {
  side_ = side;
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
