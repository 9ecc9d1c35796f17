#pragma once

// Cuts files of text or of records into chunks that threads can tokenize apart.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/files/byte_reader.hpp"
#include "data/files/record_reader.hpp"
#include "data/tokenizer/encoder.hpp"

namespace zt::data {

inline constexpr std::int64_t chunk_bytes = 256 << 10;

/// Whole records as JSON, or part of a text file, without BOM and with LF for CRLF.
struct Chunk {
  struct Place : Stretch {
    std::int64_t line = 0;
  };

  std::size_t file = 0;  ///< An index into the files.
  std::string text;
  std::vector<Place> records;
  bool starts_file = false;
  bool ends_file = false;
};

class Chunker {
 public:
  /// It leaves each file once it has read about `look_bytes` of it.
  Chunker(std::span<const InputFile> files, const TokenizerSpec* spec, std::int64_t look_bytes);

  std::optional<Chunk> next();
  /// The stored bytes that it has read.
  [[nodiscard]] std::int64_t position() const;

 private:
  void read_records(Chunk& chunk);
  void read_text(Chunk& chunk);
  bool read_more();
  void check_utf8(bool more);
  std::size_t find_cut(std::size_t from);
  bool keeps_tokens(std::size_t cut);
  [[nodiscard]] std::int64_t line_at(std::size_t byte) const;

  std::span<const InputFile> files_;
  const TokenizerSpec* spec_;
  std::int64_t look_bytes_;
  std::optional<Encoder> encoder_;
  std::int64_t earlier_bytes_ = 0;

  std::size_t file_ = 0;
  std::unique_ptr<RecordReader> records_;
  std::optional<ByteReader> reader_;
  std::int64_t read_bytes_ = 0;
  std::int64_t line_ = 1;
  bool started_ = false;
  std::string pending_;
  std::size_t valid_bytes_ = 0;  ///< How much of pending_ is known to be UTF-8.
};

}  // namespace zt::data
