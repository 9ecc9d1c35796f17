#include "data/cache.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <ctime>
#include <new>
#include <vector>

#include "support/error.hpp"
#include "support/log.hpp"

namespace zt::data {
namespace {

/// The version in the name changes with the layout of entries.
constexpr const char* cache_name = "data-v1";
constexpr std::size_t hash_letters = 32;
constexpr std::int64_t sample_bytes = 16 << 10;
constexpr std::int64_t spot_check_bytes = 256 << 10;
constexpr std::int64_t remembered_size_bytes = 1 << 20;
/// How much is read only to check entries. Past that, they are spot-checked.
constexpr std::int64_t check_budget_bytes = 1 << 30;
constexpr std::int64_t read_only_budget_bytes = 64 << 20;

using HashText = std::array<char, hash_letters>;

struct Footer {
  EntryFacts facts;
  HashText payload_hash;
  HashText spot_hash;
};

HashText to_hash_text(const Digest& digest) {
  HashText letters{};
  std::ranges::copy(digest.hex(), letters.begin());
  return letters;
}

template <class T>
std::span<const std::byte> bytes_in(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

/// The last bytes of an entry, which tie its footer to its key and its size.
HashText seal_of(const std::string& key, std::int64_t payload_bytes, const Footer& footer) {
  return to_hash_text(Digest().add(key).add(payload_bytes).add_bytes(bytes_in(footer)));
}

[[noreturn]] void fail_to_cache(const fs::path& folder, std::string_view cause) {
  throw InputError(
      "{}: cannot write the cache of tokenized data ({}); set ZEROTRAIN_DATA_CACHE to a folder with room that "
      "you can write to",
      folder.string(), cause);
}

struct stat status_of(const fs::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) {
    throw InputError("{}: cannot read it: {}; check the path", path.string(), describe_errno(errno));
  }
  return status;
}

/// Changes whenever the file does.
std::string stamp_of(const fs::path& path) {
  // The device is left out, because its number differs from node to node. The change time cannot be forged.
  const struct stat status = status_of(path);
  return Digest()
      .add(fmt::format("{} {} {}.{} {}.{}", status.st_ino, status.st_size, status.st_mtim.tv_sec,
                       status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec))
      .add(path.native())
      .hex();
}

/// Where the file system has no locks, each process builds its own copy, which costs time and nothing else.
class Lock {
 public:
  explicit Lock(const fs::path& path) : descriptor_(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
    if (descriptor_ < 0 || ::flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
    log_detail("waiting for another process that is tokenizing the same data");
    while (::flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) {
    }
  }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() {
    if (descriptor_ >= 0) ::close(descriptor_);
  }

 private:
  int descriptor_;
};

/// A file with a name that no other process has, on any node. It is removed unless it is published.
class PartialFile {
 public:
  explicit PartialFile(const fs::path& folder)
      : path_(folder / fmt::format("{}-{}", ::getpid(), std::chrono::system_clock::now().time_since_epoch().count())),
        file_(path_, File::Mode::create) {}
  PartialFile(const PartialFile&) = delete;
  PartialFile& operator=(const PartialFile&) = delete;
  ~PartialFile() { ::unlink(path_.c_str()); }

  File& file() { return file_; }
  void publish(const fs::path& as) {
    if (::rename(path_.c_str(), as.c_str()) != 0) fail_to_cache(as.parent_path(), describe_errno(errno));
  }

 private:
  fs::path path_;
  File file_;
};

/// Removes what killed processes left. A live one writes its file all the time.
void remove_abandoned(const fs::path& folder) {
  std::error_code ignored;
  for (fs::directory_iterator next(folder, ignored); next != fs::directory_iterator(); next.increment(ignored)) {
    if (next->last_write_time(ignored) < fs::file_time_type::clock::now() - std::chrono::hours(1)) {
      fs::remove(next->path(), ignored);
    }
  }
}

std::optional<std::string> recall_hash(const fs::path& note) {
  try {
    const std::string text = read_text(note, 2 * hash_letters);
    std::string hash = text.substr(0, hash_letters);
    if (text == hash + Digest().add(hash).hex()) return hash;
  } catch (const InputError&) {
    return std::nullopt;
  }
  return std::nullopt;
}

}  // namespace

Digest::Digest() : state_(XXH3_createState(), XXH3_freeState) {
  if (state_ == nullptr) throw std::bad_alloc();
  XXH3_128bits_reset(state_.get());
}

Digest& Digest::add_bytes(std::span<const std::byte> bytes) {
  XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
  return *this;
}

Digest& Digest::add(std::int64_t number) { return add_bytes(bytes_in(number)); }

Digest& Digest::add(std::string_view text) { return add(std::ssize(text)).add_bytes(std::as_bytes(std::span(text))); }

Digest& Digest::add(const File& file, Range bytes, std::int64_t limit_bytes) {
  return add([&](std::int64_t at, std::span<std::byte> into) { file.read_at(at, into); }, bytes, limit_bytes);
}

Digest& Digest::add(const ReadAt& read_at, Range bytes, std::int64_t limit_bytes) {
  const bool whole = bytes.size() <= std::max(limit_bytes, 2 * sample_bytes);
  std::vector<std::byte> block(std::min(bytes.size(), whole ? 16 * sample_bytes : sample_bytes));
  if (block.empty()) return *this;
  const std::int64_t blocks =
      whole ? ceil_div(bytes.size(), std::ssize(block)) : std::max<std::int64_t>(2, limit_bytes / sample_bytes);
  const std::int64_t stride = whole ? std::ssize(block) : (bytes.size() - sample_bytes) / (blocks - 1);
  for (std::int64_t i = 0; i < blocks; ++i) {
    const std::int64_t at = !whole && i == blocks - 1 ? bytes.end - sample_bytes : bytes.begin + (i * stride);
    const std::span<std::byte> part = std::span(block).first(std::min(std::ssize(block), bytes.end - at));
    read_at(at, part);
    add_bytes(part);
  }
  return *this;
}

std::string Digest::hex() const {
  const XXH128_hash_t hash = XXH3_128bits_digest(state_.get());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

Cache::Cache(bool read_only)
    : folder_(cache_folder() / cache_name),
      read_only_(read_only),
      budget_bytes_(read_only ? read_only_budget_bytes : check_budget_bytes) {}

bool Cache::can_afford(std::int64_t bytes) {
  if (bytes > budget_bytes_) return false;
  budget_bytes_ -= bytes;
  return true;
}

void Cache::make_folders() const {
  for (const char* name : {"hashes", "locks", "partial"}) {
    std::error_code error;
    fs::create_directories(folder_ / name, error);
    if (error) fail_to_cache(folder_, error.message());
  }
}

std::optional<std::string> Cache::hash_of(const InputFile& file) {
  // A file that changed just now could change again within one tick of the file system's clock.
  constexpr std::time_t settle_seconds = 2;
  const bool settled = std::time(nullptr) - status_of(file.path).st_ctim.tv_sec > settle_seconds;
  const bool remembered = settled && file.size_bytes >= remembered_size_bytes;
  const fs::path note = folder_ / "hashes" / stamp_of(file.path);
  if (auto known = remembered ? recall_hash(note) : std::nullopt) return known;
  if (read_only_ && !can_afford(file.size_bytes)) return std::nullopt;
  const File content(file.path, File::Mode::read);
  std::string hash = Digest().add(content, {0, content.size()}, content.size()).hex();
  if (!remembered || read_only_) return hash;
  try {
    make_folders();
    PartialFile partial(folder_ / "partial");
    partial.file().write(hash + Digest().add(hash).hex());
    partial.publish(note);
  } catch (const std::runtime_error& error) {
    // The note only saves time, and a cache that cannot be written may still hold every entry.
    log_detail(error.what());
  }
  return hash;
}

std::optional<CacheEntry> Cache::find(const std::string& key) {
  try {
    const File file(folder_ / key, File::Mode::read);
    const std::int64_t payload_bytes = file.size() - static_cast<std::int64_t>(sizeof(Footer) + sizeof(HashText));
    if (payload_bytes < 0) return std::nullopt;
    Footer footer{};
    HashText seal{};
    file.read_at(payload_bytes, std::as_writable_bytes(std::span(&footer, 1)));
    file.read_at(file.size() - std::ssize(seal), std::as_writable_bytes(std::span(seal)));
    if (seal != seal_of(key, payload_bytes, footer)) return std::nullopt;
    const bool whole = can_afford(payload_bytes);
    const HashText found =
        to_hash_text(Digest().add(file, {0, payload_bytes}, whole ? payload_bytes : spot_check_bytes));
    if (found == (whole ? footer.payload_hash : footer.spot_hash)) {
      return CacheEntry{
          file.path(), footer.facts, payload_bytes, {footer.payload_hash.begin(), footer.payload_hash.end()}};
    }
    // Whoever rebuilds it looks again first, and must see the damage too.
    if (whole) budget_bytes_ += payload_bytes;
    return std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

CacheEntry Cache::find_or_build(const std::string& key, const std::function<EntryFacts(const PayloadWriter&)>& build) {
  if (std::optional<CacheEntry> entry = find(key)) return *std::move(entry);
  make_folders();
  const Lock lock(folder_ / "locks" / key);
  if (std::optional<CacheEntry> entry = find(key)) return *std::move(entry);
  remove_abandoned(folder_ / "partial");
  try {
    PartialFile partial(folder_ / "partial");
    File& file = partial.file();
    Digest payload;
    Footer footer{};
    footer.facts = build([&](std::span<const std::byte> bytes) {
      file.write(bytes);
      payload.add_bytes(bytes);
    });
    const std::int64_t payload_bytes = file.size();
    footer.payload_hash = to_hash_text(payload);
    footer.spot_hash =
        to_hash_text(Digest().add(File(file.path(), File::Mode::read), {0, payload_bytes}, spot_check_bytes));
    file.write(bytes_in(footer));
    file.write(bytes_in(seal_of(key, payload_bytes, footer)));
    file.sync();
    partial.publish(folder_ / key);
    return {folder_ / key, footer.facts, payload_bytes, payload.hex()};
  } catch (const RunError& error) {
    fail_to_cache(folder_, error.what());
  }
}

}  // namespace zt::data
