#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "support/files.hpp"

namespace zt {

/// A file that grows by whole records, and is not worth a job's life. What cannot be written gets a warning, waits in
/// memory, and goes out with the next record that can.
class RecordFile {
 public:
  /// Keeps the first `kept_bytes` of an existing file.
  RecordFile(fs::path path, std::int64_t kept_bytes);
  RecordFile(const RecordFile&) = delete;
  RecordFile& operator=(const RecordFile&) = delete;
  ~RecordFile();

  /// With what waits.
  [[nodiscard]] std::int64_t size() const { return written_bytes_ + std::ssize(waiting_); }
  void append(std::string_view record);
  void cut_to(std::int64_t bytes);

 private:
  /// 0, or the errno that kept it from writing all that waits.
  int flush();

  fs::path path_;
  int descriptor_ = -1;
  std::int64_t written_bytes_;
  std::string waiting_;
};

}  // namespace zt
