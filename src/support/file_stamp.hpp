#pragma once

// Whether an input is still the file that the run began with.

#include <cstdint>

#include "support/files.hpp"

namespace zt {

struct FileStamp {
  enum class Change : std::uint8_t {
    none,
    written,  ///< Or only touched: its size is the same.
    resized,
    gone,  ///< Removed, or replaced by another file.
  };

  explicit FileStamp(fs::path file);

  [[nodiscard]] Change change() const;
  /// Throws an InputError that names the file, if it has changed in any way.
  void require_unchanged() const;
  [[noreturn]] void fail() const;

  fs::path path;
  std::uint64_t inode = 0;  ///< 0 if there is no such file.
  std::int64_t size_bytes = 0;
  std::int64_t written_nanoseconds = 0;
};

}  // namespace zt
