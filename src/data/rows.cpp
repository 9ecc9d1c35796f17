#include "data/rows.hpp"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <numeric>
#include <utility>

#include "support/error.hpp"
#include "support/log.hpp"

namespace zt::data {
namespace {

constexpr auto piece_bytes = static_cast<std::int64_t>(sizeof(Piece));

std::int64_t offset_of(const ShardLayout& layout, std::int64_t token) {
  return layout.offset_bytes + (token * bytes_of(layout.width));
}

[[noreturn]] void fail_on_id(const TokenFile& file, std::int64_t index, std::int64_t id, std::int64_t vocab_size) {
  throw InputError(
      "{}: token {} has id {}, outside the model's vocabulary of {}; use the model that it was tokenized "
      "for, or raise model.vocab_size{}",
      file.path.string(), file.skipped_tokens + index, id, vocab_size,
      file.layout.kind == ShardKind::headerless ? ", or check data.token_dtype" : "");
}

/// `stored` starts at the file's token number `first`.
void widen_checked(const TokenFile& file, std::int64_t first, std::span<const std::byte> stored,
                   std::int64_t vocab_size, std::span<std::int32_t> into) {
  const std::int64_t bad = widen_ids(stored, file.layout.width, vocab_size, into);
  if (bad >= 0) fail_on_id(file, first + bad, id_at(stored, file.layout.width, bad), vocab_size);
}

/// Makes plain ids of stored FlaggedTokens.
void take_flags(std::span<std::byte> stored, std::span<std::int32_t> marks) {
  for (std::size_t i = 0; i < stored.size() / sizeof(FlaggedToken); ++i) {
    FlaggedToken flagged = 0;
    std::memcpy(&flagged, &stored[i * sizeof flagged], sizeof flagged);
    if (!marks.empty() && (flagged & begins_flag) != 0) marks[i] = 0;
    const Token token = token_of(flagged);
    std::memcpy(&stored[i * sizeof flagged], &token, sizeof token);
  }
}

void mark_delimiters(const TokenFile& file, std::span<const std::int32_t> tokens, std::span<std::int32_t> marks) {
  if (file.boundaries != Boundaries::before_delimiter && file.boundaries != Boundaries::after_delimiter) return;
  const std::size_t shift = file.boundaries == Boundaries::after_delimiter ? 1 : 0;
  for (std::size_t i = 0; i < tokens.size() && i + shift < marks.size(); ++i) {
    if (tokens[i] == file.delimiter) marks[i + shift] = 0;
  }
}

}  // namespace

void check_ids(const TokenFile& file, std::int64_t count, std::int64_t vocab_size) {
  constexpr std::int64_t block_tokens = 65536;
  const std::int64_t width = bytes_of(file.layout.width);
  const File content(file.path, File::Mode::read);
  std::vector<std::byte> stored;
  std::vector<std::int32_t> ids;
  for (std::int64_t first = 0; first < count; first += block_tokens) {
    ids.resize(std::min(block_tokens, count - first));
    stored.resize(std::ssize(ids) * width);
    content.read_at(offset_of(file.layout, first), stored);
    widen_checked(file, first, stored, vocab_size, ids);
  }
}

std::int64_t stream_rows(std::int64_t tokens, std::int64_t sequence_length, bool with_partial_row) {
  const std::int64_t labels = std::max<std::int64_t>(tokens - 1, 0);
  return with_partial_row ? ceil_div(labels, sequence_length) : labels / sequence_length;
}

void pad_row(const Row& row, std::int64_t first) {
  if (row.real_tokens != nullptr) *row.real_tokens = static_cast<std::int32_t>(first);
  std::ranges::fill(row.tokens.subspan(first), 0);
  std::ranges::fill(row.labels.subspan(first), no_label);
  std::iota(row.positions.begin() + first, row.positions.end(), 0);
}

Rows::Rows(Files files, std::int64_t sequence_length, std::int64_t vocab_size, bool with_partial_row)
    : files_(std::move(files)), sequence_length_(sequence_length), vocab_size_(vocab_size) {
  for (const TokenFile& file : files_.stream) {
    stream_.push_back(hold(file.path, offset_of(file.layout, file.layout.tokens)));
    indexes_.push_back(file.boundaries == Boundaries::indexed ? hold(megatron_index_of(file.path), 0) : nullptr);
    stream_starts_.push_back(stream_starts_.back() + file.layout.tokens);
  }
  stream_rows_ = stream_rows(stream_starts_.back(), sequence_length, with_partial_row);
  for (const TokenFile& file : files_.examples) {
    examples_.push_back(hold(file.path, offset_of(file.layout, file.layout.tokens)));
  }
  if (files_.piece_count == 0) return;
  pieces_ = hold(files_.pieces, files_.piece_count * piece_bytes);
  Piece last{};
  pieces_->read_at((files_.piece_count - 1) * piece_bytes, std::as_writable_bytes(std::span(&last, 1)));
  example_rows_ = last.row + 1;
}

const HeldFile* Rows::hold(const fs::path& path, std::int64_t least_bytes) {
  constexpr std::int64_t sample_bytes = 32 << 20;
  const std::int64_t files = std::ssize(files_.stream) + std::ssize(files_.examples);
  return held_.emplace_back(std::make_unique<HeldFile>(path, least_bytes, sample_bytes / files)).get();
}

void Rows::read_stream(std::int64_t first, std::span<std::int32_t> into, std::span<std::int32_t> marks) const {
  for (auto part = std::ranges::upper_bound(stream_starts_, first) - stream_starts_.begin() - 1; !into.empty();
       ++part) {
    const TokenFile& file = files_.stream[part];
    const std::int64_t width = bytes_of(file.layout.width);
    const std::int64_t within = first - stream_starts_[part];
    const std::int64_t count = std::min(std::ssize(into), file.layout.tokens - within);
    std::vector<std::byte> stored(count * width);
    if (count > 0) stream_[part]->read_at(offset_of(file.layout, within), stored);
    if (file.boundaries == Boundaries::flagged) take_flags(stored, marks);
    widen_checked(file, within, stored, vocab_size_, into.first(count));
    if (!marks.empty()) {
      mark_delimiters(file, into.first(count), marks);
      if (const HeldFile* index = indexes_[part]) {
        index->peek([&](std::span<const std::byte> bytes) {
          mark_documents(bytes, file.layout.width, file.skipped_tokens + within, marks.first(count));
        });
      }
      marks = marks.subspan(count);
    }
    into = into.subspan(count);
    first += count;
  }
}

std::vector<Piece> Rows::pieces_of(std::int64_t index, std::int64_t* first) const {
  std::span<const Piece> found;
  pieces_->peek([&](std::span<const std::byte> bytes) {
    const std::span all(reinterpret_cast<const Piece*>(bytes.data()), static_cast<std::size_t>(files_.piece_count));
    found = std::ranges::equal_range(all, index - stream_rows_, {}, &Piece::row);
    if (first != nullptr) *first = found.data() - all.data();
  });
  std::vector<Piece> pieces(found.size());
  pieces_->peek([&](std::span<const std::byte>) { std::ranges::copy(found, pieces.begin()); });
  return pieces;
}

void Rows::read_examples(std::span<const Piece> pieces, const Row& row) const {
  std::int64_t used = 0;
  for (const Piece& piece : pieces) {
    const TokenFile& file = files_.examples.at(piece.part);
    expect(piece.first_token >= 0 && piece.first_token + piece.positions < file.layout.tokens &&
               used + piece.positions <= sequence_length_,
           "the cached rows are undamaged");
    std::vector<FlaggedToken> flagged(piece.positions + 1);
    examples_[piece.part]->read_at(offset_of(file.layout, piece.first_token),
                                   std::as_writable_bytes(std::span(flagged)));
    const auto checked_token = [&](std::int32_t at) {
      const Token token = token_of(flagged[at]);
      if (token >= vocab_size_) fail_on_id(file, piece.first_token + at, token, vocab_size_);
      return token;
    };
    for (std::int32_t at = 0; at < piece.positions; ++at, ++used) {
      row.tokens[used] = checked_token(at);
      row.labels[used] = (flagged[at + 1] & trained_flag) != 0 ? checked_token(at + 1) : no_label;
      row.positions[used] = at;
    }
  }
  pad_row(row, used);
}

void Rows::read(std::int64_t index, const Row& row) const {
  if (index >= stream_rows_) {
    read_examples(pieces_of(index), row);
    return;
  }
  const std::int64_t count = label_count(index);
  // A partial row's padding stays in its last segment: attention is causal, so nothing that has a label sees it.
  pad_row(row, count);
  std::ranges::fill(row.positions, 1);
  read_stream(index * sequence_length_, row.tokens.first(count), row.positions.first(count));
  read_stream((index * sequence_length_) + 1, row.labels.first(count), {});
  count_positions(row.positions);
}

void Rows::count_positions(std::span<std::int32_t> marks) const {
  std::int64_t documents = 1;
  marks[0] = 0;
  for (std::size_t i = 1; i < marks.size(); ++i) {
    if (marks[i] != 0 || ++documents > most_documents_) marks[i] = marks[i - 1] + 1;
  }
  if (documents <= most_documents_) return;
  static std::once_flag once;
  std::call_once(once, [&] {
    log_warning(
        fmt::format("data.separate_documents: a row has {} documents, and memory was planned for {}; the last "
                    "ones of such a row see each other",
                    documents, most_documents_));
  });
}

int Rows::limit_documents_per_row() {
  constexpr std::int64_t scanned_tokens = 16 << 20;
  const std::int64_t stride = std::max<std::int64_t>(1, stream_starts_.back() / scanned_tokens);
  std::vector<std::int32_t> tokens(sequence_length_);
  std::vector<std::int32_t> labels(sequence_length_);
  std::vector<std::int32_t> positions(sequence_length_);
  std::int64_t most = 1;
  for (std::int64_t index = 0; index < stream_rows_; index += stride) {
    read(index, {tokens, labels, positions});
    most = std::max<std::int64_t>(most, std::ranges::count(positions, 0));
  }
  if (stride > 1) most = std::min(std::max<std::int64_t>(2 * most, max_examples_per_row), sequence_length_);
  most_documents_ = most;
  return static_cast<int>(most);
}

std::int64_t Rows::label_count(std::int64_t index) const {
  if (index < stream_rows_) return std::min(sequence_length_, stream_starts_.back() - 1 - (index * sequence_length_));
  std::int64_t labels = 0;
  for (const Piece& piece : pieces_of(index)) labels += piece.labels;
  return labels;
}

std::int64_t Rows::padding(std::int64_t index) const {
  if (index < stream_rows_) return sequence_length_ - label_count(index);
  std::int64_t left = sequence_length_;
  for (const Piece& piece : pieces_of(index)) left -= piece.positions;
  return left;
}

std::vector<PairPlace> Rows::pairs(std::int64_t index) const {
  std::int64_t first = 0;
  const std::vector<Piece> pieces = pieces_of(index, &first);
  std::vector<PairPlace> places;
  for (std::int64_t at = 0; at + 1 < std::ssize(pieces); at += 2) {
    const std::int32_t begin = places.empty() ? 0 : places.back().end;
    const std::int32_t middle = begin + pieces[at].positions;
    places.push_back({begin, middle, middle + pieces[at + 1].positions, (first + at) / 2});
  }
  return places;
}

}  // namespace zt::data
