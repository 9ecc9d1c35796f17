#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "support/files.hpp"

namespace zt {

/// Zeroed room on a disk, which has no name and so goes with the process. Each failure is a RunError.
class SpillFile {
 public:
  /// Reserves all of it at once, so that a disk that fills later does no harm.
  SpillFile(fs::path folder, std::int64_t bytes);
  SpillFile(const SpillFile&) = delete;
  SpillFile& operator=(const SpillFile&) = delete;
  ~SpillFile();

  /// It also has the system fetch what follows.
  void read(std::int64_t offset, std::span<std::byte> into) const;
  /// The disk's part of it is only begun.
  void write(std::int64_t offset, std::span<const std::byte> bytes) const;
  /// Only this learns of a write that the disk has lost, after which a read could give older bytes.
  void sync() const;

 private:
  [[noreturn]] void fail(const char* action, int code) const;

  fs::path folder_;
  int descriptor_ = -1;
};

}  // namespace zt
