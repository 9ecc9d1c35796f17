#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "support/files.hpp"

namespace zt::data {

class Decompressor;

/// Reads a file from start to end, and decompresses it if it starts like gzip or Zstandard.
class ByteReader {
 public:
  explicit ByteReader(const fs::path& path);
  ByteReader(const ByteReader&) = delete;
  ByteReader& operator=(const ByteReader&) = delete;
  ~ByteReader();

  /// Appends `count` bytes. Returns false if the file ended before that.
  bool append(std::size_t count, std::string& into);
  /// How far into the file as it is stored the reading has got.
  [[nodiscard]] std::int64_t position() const { return offset_ - std::ssize(unread_); }

 private:
  File file_;
  std::int64_t size_;
  std::int64_t offset_ = 0;
  std::string input_;
  std::string_view unread_;
  std::unique_ptr<Decompressor> decompressor_;
};

/// The part of a file that has been read and not yet used, less a leading BOM.
class ByteWindow {
 public:
  explicit ByteWindow(const fs::path& path);

  [[nodiscard]] std::string_view text() const { return std::string_view(bytes_).substr(dropped_); }
  /// Returns false if the file has no more.
  bool grow();
  void drop(std::size_t count) { dropped_ += count; }
  /// About how far into the file as it is stored the used bytes reach.
  [[nodiscard]] std::int64_t position() const;

 private:
  ByteReader reader_;
  std::string bytes_;
  std::size_t dropped_ = 0;
  std::int64_t read_bytes_ = 0;
};

}  // namespace zt::data
