#include "report/progress/record_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "support/log.hpp"

namespace zt {

RecordFile::RecordFile(fs::path path, std::int64_t kept_bytes) : path_(std::move(path)), written_bytes_(kept_bytes) {
  flush();
}

RecordFile::~RecordFile() {
  if (flush() != 0) log_warning(path_.string() + ": it lacks the last steps, which could not be written");
  if (descriptor_ >= 0) ::close(descriptor_);
}

int RecordFile::flush() {
  if (descriptor_ < 0) {
    std::error_code ignored;
    fs::create_directories(path_.parent_path(), ignored);
    descriptor_ = ::open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (descriptor_ < 0) return errno;
  }
  const auto drop_excess = [&] {
    return ::lseek(descriptor_, 0, SEEK_END) <= written_bytes_ || ::ftruncate(descriptor_, written_bytes_) == 0;
  };
  if (!drop_excess()) return errno;
  for (std::string_view rest = waiting_; !rest.empty();) {
    const ssize_t put = ::write(descriptor_, rest.data(), rest.size());
    if (put < 0) {
      const int code = errno;
      drop_excess();
      return code;
    }
    rest.remove_prefix(put);
  }
  written_bytes_ = size();
  waiting_.clear();
  return 0;
}

void RecordFile::append(std::string_view record) {
  const bool warned = !waiting_.empty();
  waiting_ += record;
  if (const int code = flush(); code != 0 && !warned) {
    log_warning(
        fmt::format("{}: cannot write it: {}; training goes on, and it catches up once it can. Mend that "
                    "before the next checkpoint is due",
                    path_.string(), describe_errno(code)));
  }
}

void RecordFile::cut_to(std::int64_t bytes) {
  written_bytes_ = std::min(written_bytes_, bytes);
  waiting_.resize(bytes - written_bytes_);
}

}  // namespace zt
