#include "support/files.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "support/error.hpp"
#include "support/folders.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

[[noreturn]] void fail_to_read(const fs::path& path, int code) {
  throw InputError("{}: cannot read it: {}; check the path and its permissions", path.string(), describe_errno(code));
}

[[noreturn]] void fail_to_write(const fs::path& path, int code) {
  const bool full = code == ENOSPC || code == EDQUOT || code == EFBIG;
  throw RunError("{}: cannot write it: {}; {}", path.string(), describe_errno(code),
                 full ? "free some space and run the command again" : "check the folder and its permissions");
}

}  // namespace

std::string describe_errno(int code) { return std::generic_category().message(code); }

File::File(const fs::path& path, Mode mode) : path_(path) {
  int flags = O_RDONLY;
  if (mode != Mode::read) flags = O_WRONLY | O_CREAT | (mode == Mode::create ? O_TRUNC : O_APPEND);
  std::error_code ignored;
  if (mode == Mode::read && fs::is_directory(path, ignored)) fail_to_read(path, EISDIR);
  const int code = outlasting_a_full_disk([&] {
    descriptor_ = ::open(path.c_str(), flags | O_CLOEXEC, 0666);
    return descriptor_ < 0 ? errno : 0;
  });
  if (code == 0) return;
  if (mode == Mode::read) fail_to_read(path, code);
  fail_to_write(path, code);
}

File::File(File&& other) noexcept : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File& File::operator=(File&& other) noexcept {
  path_.swap(other.path_);
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

std::int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail_to_read(path_, errno);
  return status.st_size;
}

void File::read_at(std::int64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t got = ::pread(descriptor_, into.data(), into.size(), offset);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail_to_read(path_, errno);
    if (got == 0) throw InputError("{}: it is cut short at byte {}; copy or download it again", path_.string(), offset);
    offset += got;
    into = into.subspan(got);
  }
}

void File::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    ssize_t put = 0;
    const int code = outlasting_a_full_disk([&] {
      put = ::write(descriptor_, bytes.data(), bytes.size());
      return put < 0 ? errno : 0;
    });
    if (code == EINTR) continue;
    if (code != 0) fail_to_write(path_, code);
    bytes = bytes.subspan(put);
  }
}

void File::sync() {
  if (::fsync(descriptor_) != 0) fail_to_write(path_, errno);
}

MappedFile::MappedFile(const fs::path& path) {
  const File file(path, File::Mode::read);
  const auto size = static_cast<std::size_t>(file.size());
  if (size == 0) return;
  void* start = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (start == MAP_FAILED) fail_to_read(path, errno);
  bytes_ = {static_cast<std::byte*>(start), size};
}

MappedFile::MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}

MappedFile& MappedFile::operator=(MappedFile&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  return *this;
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) ::munmap(bytes_.data(), bytes_.size());
}

std::string read_text(const fs::path& path, std::int64_t limit_bytes) {
  const File file(path, File::Mode::read);
  const std::int64_t stated_size = file.size();
  std::string text;
  std::array<char, 65536> chunk{};
  for (;;) {
    if (stated_size > limit_bytes || std::ssize(text) > limit_bytes) {
      throw InputError("{}: it is larger than the limit of {} for such a file; check that it is the file you meant",
                       path.string(), format_bytes(limit_bytes));
    }
    const ssize_t got = ::read(file.descriptor(), chunk.data(), chunk.size());
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail_to_read(path, errno);
    if (got == 0) break;
    text.append(chunk.data(), got);
  }
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    throw InputError("{}: it is saved as UTF-16; save it as UTF-8", path.string());
  }
  if (text.starts_with(utf8_bom)) text.erase(0, utf8_bom.size());
  return text;
}

void write_atomically(const fs::path& path, std::string_view content) {
  const fs::path partial = fmt::format("{}.{}.partial", path.string(), ::getpid());
  try {
    File file(partial, File::Mode::create);
    file.write(content);
    file.sync();
    if (::rename(partial.c_str(), path.c_str()) != 0) fail_to_write(path, errno);
  } catch (const RunError&) {
    ::unlink(partial.c_str());
    throw;
  }
  sync_folder(fs::absolute(path).parent_path());
}

void sync_folder(const fs::path& folder) {
  const int descriptor = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) fail_to_write(folder, errno);
  const int code = ::fsync(descriptor) == 0 ? 0 : errno;
  ::close(descriptor);
  // Some network file systems cannot sync a folder, and say so with EINVAL.
  if (code != 0 && code != EINVAL) fail_to_write(folder, code);
}

fs::path cache_folder() {
  if (const auto folder = environment_variable("ZEROTRAIN_DATA_CACHE")) return *folder;
  if (const auto folder = environment_variable("ZEROTRAIN_CACHE")) return *folder;
  if (const auto folder = environment_variable("XDG_CACHE_HOME")) return fs::path(*folder) / "zerotrain";
  if (const auto home = environment_variable("HOME")) return fs::path(*home) / ".cache" / "zerotrain";
  return fs::temp_directory_path() / fmt::format("zerotrain-{}", ::getuid());
}

}  // namespace zt
