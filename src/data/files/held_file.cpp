#include "data/files/held_file.hpp"

#include <sys/mman.h>

#include <csetjmp>
#include <csignal>
#include <cstring>
#include <mutex>

#include "data/cache.hpp"
#include "support/error.hpp"
#include "support/log.hpp"

namespace zt::data {
namespace {

thread_local sigjmp_buf* way_back = nullptr;

/// A mapped page past the end of a file that has shrunk raises SIGBUS.
void on_bus_error(int number) {
  if (way_back != nullptr) siglongjmp(*way_back, 1);
  std::signal(number, SIG_DFL);
  std::raise(number);
}

void catch_bus_errors() {
  struct sigaction action{};
  action.sa_handler = on_bus_error;
  action.sa_flags = SA_NODEFER;
  sigaction(SIGBUS, &action, nullptr);
}

}  // namespace

HeldFile::HeldFile(const fs::path& path, std::int64_t least_bytes, std::int64_t sample_bytes)
    : stamp_(path), mapping_(path), sample_bytes_(sample_bytes), sampled_at_nanoseconds_(stamp_.written_nanoseconds) {
  static std::once_flag once;
  std::call_once(once, catch_bus_errors);
  if (std::ssize(mapping_.bytes()) < least_bytes) stamp_.fail();
  sample_ = sample();
}

std::string HeldFile::sample() const {
  const auto read = [this](std::int64_t offset, std::span<std::byte> into) {
    copy(offset, into);
    // One read may map megabytes, and all samples together much of the file.
    ::madvise(const_cast<std::byte*>(mapping_.bytes().data()), mapping_.bytes().size(), MADV_DONTNEED);
  };
  return Digest().add(read, {0, std::ssize(mapping_.bytes())}, sample_bytes_).hex();
}

void HeldFile::peek(const std::function<void(std::span<const std::byte>)>& look) const {
  sigjmp_buf here;
  if (sigsetjmp(here, 0) != 0) {
    way_back = nullptr;
    stamp_.fail();
  }
  way_back = &here;
  look(mapping_.bytes());
  way_back = nullptr;
}

void HeldFile::copy(std::int64_t offset, std::span<std::byte> into) const {
  peek([&](std::span<const std::byte> bytes) { std::memcpy(into.data(), bytes.data() + offset, into.size()); });
}

void HeldFile::read_at(std::int64_t offset, std::span<std::byte> into) const {
  copy(offset, into);
  require_same_content();
}

void HeldFile::require_same_content() const {
  const FileStamp::Change change = stamp_.change();
  if (change == FileStamp::Change::resized) stamp_.fail();
  if (change != FileStamp::Change::written) return;
  // People touch their files so that a cluster does not purge them.
  const std::int64_t written = FileStamp(stamp_.path).written_nanoseconds;
  if (written == sampled_at_nanoseconds_) return;
  if (sample() != sample_) stamp_.fail();
  sampled_at_nanoseconds_ = written;
  if (stamp_.size_bytes <= sample_bytes_) return;
  log_warning(fmt::format("{}: it was touched or written to; samples of it are the same, so the run goes on",
                          stamp_.path.string()));
}

}  // namespace zt::data
