#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "support/file_stamp.hpp"
#include "support/files.hpp"

namespace zt::data {

/// A file that a run reads for as long as it lasts. It is mapped, so it takes no descriptor, and outlives its name.
/// If its content changes, reading is an InputError.
class HeldFile {
 public:
  /// Up to `sample_bytes` of its content tell a file that was rewritten from one that was only touched.
  HeldFile(const fs::path& path, std::int64_t least_bytes, std::int64_t sample_bytes);

  void read_at(std::int64_t offset, std::span<std::byte> into) const;
  /// Lets `look` see the bytes in place, without asking the file system whether they have changed. It is left by a
  /// jump if they are gone, so it must own nothing.
  void peek(const std::function<void(std::span<const std::byte>)>& look) const;

 private:
  void copy(std::int64_t offset, std::span<std::byte> into) const;
  /// From the mapping, since the name may be gone at any moment.
  [[nodiscard]] std::string sample() const;
  void require_same_content() const;

  FileStamp stamp_;
  MappedFile mapping_;
  std::int64_t sample_bytes_;
  std::string sample_;
  mutable std::atomic<std::int64_t> sampled_at_nanoseconds_;  ///< The file's time when it last had that sample.
};

}  // namespace zt::data
