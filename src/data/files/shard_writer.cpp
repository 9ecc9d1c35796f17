#include "data/files/shard_writer.hpp"

#include <sys/file.h>

#include <algorithm>
#include <cerrno>

#include "support/error.hpp"
#include "support/numbers.hpp"

namespace zt::data {
namespace {

/// The index stores a sequence's length in 32 bits, so a longer document is several sequences.
constexpr std::int64_t longest_sequence = std::int64_t{1} << 30U;
constexpr std::int64_t block_size = 65536;

fs::path partial(const fs::path& path) { return fs::path(path) += ".partial"; }
fs::path starts_file(const fs::path& shard) { return partial(fs::path(shard).replace_extension(".starts")); }

/// The name is fixed, so that a second try reuses the room of an interrupted one. The lock tells that from a live one.
File claim(const fs::path& shard) {
  std::error_code error;
  for (const fs::path& path : {shard, megatron_index_of(shard)}) {
    if (fs::exists(path, error)) {
      throw InputError("{}: it exists, and is never overwritten; give another --to, or remove it", path.string());
    }
  }
  fs::create_directories(fs::absolute(shard).parent_path(), error);
  try {
    File file(partial(shard), File::Mode::append);
    if (::flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      throw InputError("{}: another process is writing it; wait for that, or give another --to", shard.string());
    }
    fs::resize_file(file.path(), 0);
    return file;
  } catch (const RunError& failure) {
    throw InputError("{}", failure.what());
  }
}

/// One array of the index, written in blocks.
template <class T>
class Column {
 public:
  explicit Column(File& file) : file_(&file) {}

  void add(std::int64_t value) {
    values_.push_back(static_cast<T>(value));
    if (std::ssize(values_) == block_size) flush();
  }
  void flush() {
    file_->write(std::as_bytes(std::span(values_)));
    values_.clear();
  }

 private:
  File* file_;
  std::vector<T> values_;
};

template <class Visit>
void for_each_document(const File& starts, std::int64_t documents, const Visit& visit) {
  std::vector<std::int64_t> block;
  for (std::int64_t first = 0; first < documents; first += block_size) {
    block.resize(std::min(block_size, documents - first) + 1);
    starts.read_at(first * 8, std::as_writable_bytes(std::span(block)));
    for (std::size_t i = 1; i < block.size(); ++i) visit(Range{block[i - 1], block[i]});
  }
}

template <class T>
void write_value(File& file, T value) {
  file.write(std::as_bytes(std::span(&value, 1)));
}

}  // namespace

ShardWriter::ShardWriter(const fs::path& shard, std::int64_t vocab_size)
    : shard_(shard),
      width_(vocab_size <= uint16_ids ? IdWidth::two : IdWidth::four),
      ids_(claim(shard)),
      unfinished_{Unfinished(ids_.path()), Unfinished(starts_file(shard)),
                  Unfinished(partial(megatron_index_of(shard)))},
      starts_(starts_file(shard), File::Mode::create) {}

void ShardWriter::add(std::span<const FlaggedToken> tokens) {
  for (const FlaggedToken token : tokens) {
    if ((token & begins_flag) != 0 || tokens_ == 0) new_starts_.push_back(tokens_);
    ++tokens_;
  }
  documents_ += std::ssize(new_starts_);
  note_starts();
  ids_.write(narrow_ids(tokens, width_));
}

void ShardWriter::note_starts() {
  starts_.write(std::as_bytes(std::span(new_starts_)));
  new_starts_.clear();
}

void ShardWriter::write_index() const {
  const File starts(starts_.path(), File::Mode::read);
  const auto for_each_sequence = [&](const auto& visit) {
    for_each_document(starts, documents_, [&](Range document) {
      for (std::int64_t first = document.begin; first < document.end; first += longest_sequence) {
        visit(Range{first, std::min(first + longest_sequence, document.end)});
      }
    });
  };
  std::int64_t sequences = 0;
  for_each_sequence([&](Range) { ++sequences; });

  File index(partial(megatron_index_of(shard_)), File::Mode::create);
  index.write(megatron_magic);
  write_value(index, megatron_version);
  write_value(index, width_ == IdWidth::two ? megatron_uint16 : megatron_int32);
  write_value(index, sequences);
  write_value(index, documents_ + 1);
  Column<std::int32_t> lengths(index);
  for_each_sequence([&](Range sequence) { lengths.add(sequence.size()); });
  lengths.flush();
  Column<std::int64_t> offsets(index);
  for_each_sequence([&](Range sequence) { offsets.add(sequence.begin * bytes_of(width_)); });
  std::int64_t first_sequence = 0;
  for_each_document(starts, documents_, [&](Range document) {
    offsets.add(first_sequence);
    first_sequence += ceil_div(document.size(), longest_sequence);
  });
  offsets.add(sequences);
  offsets.flush();
  index.sync();
}

void ShardWriter::publish() {
  new_starts_.push_back(tokens_);
  note_starts();
  write_index();
  ids_.sync();
  // The index comes first, because a .bin without one would be read as headerless.
  fs::rename(partial(megatron_index_of(shard_)), megatron_index_of(shard_));
  fs::rename(ids_.path(), shard_);
  sync_folder(fs::absolute(shard_).parent_path());
}

}  // namespace zt::data
