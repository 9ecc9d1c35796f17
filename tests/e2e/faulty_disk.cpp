// Preloaded into the binary, this makes writes misbehave if their file's path matches the glob FAULT_PATH.
// FAULT is "full", "kill" (half way through the write), "lost" (as a later fdatasync says), or a number of seconds to
// take. If FAULT_WHILE is set, they misbehave only while that file exists. FREE_BYTES is what every disk claims to have
// free.

#include <dlfcn.h>
#include <fnmatch.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

bool is_affected(int descriptor) {
  const char* pattern = std::getenv("FAULT_PATH");
  if (const char* flag = std::getenv("FAULT_WHILE"); flag != nullptr && ::access(flag, F_OK) != 0) return false;
  std::array<char, 64> link{};
  std::array<char, 4096> path{};
  std::snprintf(link.data(), link.size(), "/proc/self/fd/%d", descriptor);
  return pattern != nullptr && ::readlink(link.data(), path.data(), path.size() - 1) > 0 &&
         ::fnmatch(pattern, path.data(), 0) == 0;
}

}  // namespace

extern "C" int statvfs(const char* path, struct statvfs* found) noexcept {
  const int result = reinterpret_cast<decltype(&statvfs)>(::dlsym(RTLD_NEXT, "statvfs"))(path, found);
  if (const char* bytes = std::getenv("FREE_BYTES"))
    found->f_bavail = std::strtoul(bytes, nullptr, 10) / found->f_frsize;
  return result;
}

/// As a file system that copies on write, or a disk that is dying, would answer.
extern "C" ssize_t pwrite64(int descriptor, const void* bytes, size_t count, off64_t offset) {
  const char* fault = std::getenv("FAULT");
  if (fault == nullptr || std::strcmp(fault, "full") != 0 || !is_affected(descriptor))
    return ::syscall(SYS_pwrite64, descriptor, bytes, count, offset);
  errno = ENOSPC;
  return -1;
}

extern "C" int fdatasync(int descriptor) {
  const char* fault = std::getenv("FAULT");
  if (fault == nullptr || std::strcmp(fault, "lost") != 0 || !is_affected(descriptor))
    return static_cast<int>(::syscall(SYS_fdatasync, descriptor));
  errno = EIO;
  return -1;
}

extern "C" ssize_t write(int descriptor, const void* bytes, size_t count) {
  if (const char* fault = std::getenv("FAULT"); fault != nullptr && is_affected(descriptor)) {
    if (std::strcmp(fault, "full") == 0) {
      // A real disk first takes what fits in the file's last block.
      constexpr off_t block_bytes = 64;
      const off_t room = -::lseek(descriptor, 0, SEEK_END) & (block_bytes - 1);
      if (room > 0) return ::syscall(SYS_write, descriptor, bytes, std::min<size_t>(count, room));
      errno = ENOSPC;
      return -1;
    }
    if (std::strcmp(fault, "kill") == 0) {
      ::syscall(SYS_write, descriptor, bytes, count / 2);
      std::raise(SIGKILL);
    }
    ::sleep(std::strtoul(fault, nullptr, 10));
  }
  return ::syscall(SYS_write, descriptor, bytes, count);
}
