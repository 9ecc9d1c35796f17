#include "support/folders.hpp"

#include <algorithm>
#include <cerrno>
#include <thread>

#include "support/error.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

[[noreturn]] void fail(const fs::path& path, std::string_view action, const std::error_code& error) {
  throw RunError("{}: cannot {}: {}; check the folder's free space and permissions", path.string(), action,
                 error.message());
}

}  // namespace

int outlasting_a_full_disk(const std::function<int()>& attempt) {
  constexpr std::chrono::milliseconds pause{100};
  for (int pauses_left = 30;; --pauses_left) {
    const int code = attempt();
    if ((code != ENOSPC && code != EDQUOT) || pauses_left == 0) return code;
    std::this_thread::sleep_for(pause);
  }
}

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    names.push_back(entry->path().filename().string());
  }
  if (error && error != std::errc::no_such_file_or_directory && error != std::errc::not_a_directory) {
    throw InputError("{}: cannot list it: {}; check its permissions", folder.string(), error.message());
  }
  std::ranges::sort(names);
  return names;
}

void make_folders(const fs::path& folder) {
  std::error_code error;
  outlasting_a_full_disk([&] {
    fs::create_directories(folder, error);
    return error.value();
  });
  if (error) fail(folder, "make this folder", error);
}

void move_path(const fs::path& from, const fs::path& to) {
  std::error_code error;
  outlasting_a_full_disk([&] {
    fs::rename(from, to, error);
    return error.value();
  });
  if (error) fail(from, fmt::format("move it to {}", to.string()), error);
}

bool remove_tree(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  return !error;
}

fs::path unused_path(const fs::path& wanted) {
  fs::path path = wanted;
  for (int number = 2; is_present(path); ++number) path = fmt::format("{}.{}", wanted.string(), number);
  return path;
}

std::string read_bytes(const fs::path& path, std::int64_t limit_bytes) {
  const File file(path, File::Mode::read);
  const std::int64_t size = file.size();
  if (size > limit_bytes) {
    throw InputError("{}: it is larger than the limit of {} for such a file; check that it is the file you meant",
                     path.string(), format_bytes(limit_bytes));
  }
  std::string bytes(size, '\0');
  file.read_at(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void write_durably(const fs::path& path, std::string_view content) {
  File file(path, File::Mode::create);
  file.write(content);
  file.sync();
}

}  // namespace zt
