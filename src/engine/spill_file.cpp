#include "engine/spill_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "support/error.hpp"
#include "support/folders.hpp"

namespace zt {
namespace {

constexpr std::int64_t read_ahead_bytes = std::int64_t{16} << 20U;

/// Repeats pread or pwrite until all is done. Returns 0, or an errno value.
template <class Byte>
int transfer_all(const auto& call, int descriptor, std::span<Byte> bytes, std::int64_t offset) {
  while (!bytes.empty()) {
    const ssize_t done = call(descriptor, bytes.data(), bytes.size(), offset);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) return done < 0 ? errno : EIO;
    offset += done;
    bytes = bytes.subspan(done);
  }
  return 0;
}

}  // namespace

SpillFile::SpillFile(fs::path folder, std::int64_t bytes) : folder_(std::move(folder)) {
  make_folders(folder_);
  std::string name = folder_ / ".optimizer-state-XXXXXX";
  descriptor_ = ::mkostemp(name.data(), O_CLOEXEC);
  if (descriptor_ < 0) fail("make a file for", errno);
  ::unlink(name.c_str());
  if (const int code = outlasting_a_full_disk([&] { return ::posix_fallocate(descriptor_, 0, bytes); }); code != 0) {
    ::close(descriptor_);
    fail("make room for", code);
  }
}

SpillFile::~SpillFile() { ::close(descriptor_); }

void SpillFile::read(std::int64_t offset, std::span<std::byte> into) const {
  ::posix_fadvise(descriptor_, offset + read_ahead_bytes, std::ssize(into), POSIX_FADV_WILLNEED);
  if (const int code = transfer_all(::pread, descriptor_, into, offset); code != 0) fail("read", code);
}

void SpillFile::write(std::int64_t offset, std::span<const std::byte> bytes) const {
  const int code = outlasting_a_full_disk([&] { return transfer_all(::pwrite, descriptor_, bytes, offset); });
  if (code != 0) fail("write", code);
  ::sync_file_range(descriptor_, offset, std::ssize(bytes), SYNC_FILE_RANGE_WRITE);
}

void SpillFile::sync() const {
  if (::fdatasync(descriptor_) != 0) fail("write", errno);
}

void SpillFile::fail(const char* action, int code) const {
  throw RunError(
      "{}: cannot {} the optimizer's state: {}; checkpoints are untouched, so free some space or choose another "
      "offload.folder, and run the command again",
      folder_.string(), action, describe_errno(code));
}

}  // namespace zt
