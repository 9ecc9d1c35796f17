#include "support/file_stamp.hpp"

#include <sys/stat.h>

#include "support/error.hpp"

namespace zt {

FileStamp::FileStamp(fs::path file) : path(std::move(file)) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) return;
  inode = status.st_ino;
  size_bytes = status.st_size;
  written_nanoseconds = (status.st_mtim.tv_sec * 1'000'000'000) + status.st_mtim.tv_nsec;
}

FileStamp::Change FileStamp::change() const {
  const FileStamp now(path);
  if (now.inode != inode) return Change::gone;
  if (now.size_bytes != size_bytes) return Change::resized;
  return now.written_nanoseconds == written_nanoseconds ? Change::none : Change::written;
}

void FileStamp::require_unchanged() const {
  if (change() != Change::none) fail();
}

void FileStamp::fail() const {
  const std::int64_t now = FileStamp(path).size_bytes;
  throw InputError("{}: it changed while it was in use{}; make it whole again, and run the same command", path.string(),
                   now == size_bytes ? "" : fmt::format(", from {} bytes to {}", size_bytes, now));
}

}  // namespace zt
