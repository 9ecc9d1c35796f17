#include "comm/cpu/shared_memory.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <deque>
#include <map>
#include <utility>

namespace zt {
namespace {

/// Messages start on a cache line, so that no element is split where a ring wraps.
constexpr std::size_t line_bytes = 64;
/// The most that is copied before the other side may see it.
constexpr std::size_t chunk_bytes = std::size_t{128} << 10U;

constexpr std::size_t padded(std::size_t bytes) { return (bytes + line_bytes - 1) / line_bytes * line_bytes; }

/// A rank sleeps on its own bell, and never spins: the core is needed for compute. All of it starts as zeros.
struct alignas(line_bytes) Bell {
  std::atomic<std::uint32_t> rings;
  std::atomic<bool> sleeping;

  void ring() {
    ++rings;
    if (sleeping.exchange(false)) syscall(SYS_futex, &rings, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }
  void sleep_unless_rung_since(std::uint32_t seen) {
    sleeping = true;
    syscall(SYS_futex, &rings, FUTEX_WAIT, seen, nullptr, nullptr, 0);
    sleeping = false;
  }
};

/// Counts of bytes since the start; the ring's own bytes follow it.
struct Ring {
  alignas(line_bytes) std::atomic<std::uint64_t> written;
  alignas(line_bytes) std::atomic<std::uint64_t> read;
  std::atomic<bool> writer_wants_room;

  std::byte* bytes() { return reinterpret_cast<std::byte*>(this + 1); }
};

/// A bell for each member, then a ring for each ordered pair. Only the pages that a rank touches cost it memory.
struct MappingLayout {
  std::size_t members = 0;

  /// Small enough to stay in the cache, and for all of a rank's rings to take about 4 MiB at most.
  [[nodiscard]] std::size_t ring_bytes() const {
    return std::clamp<std::size_t>(std::bit_floor((std::size_t{2} << 20U) / (members - 1)), 32U << 10U, 1U << 20U);
  }
  [[nodiscard]] std::size_t ring_offset(std::size_t from, std::size_t to) const {
    return (members * sizeof(Bell)) + (((from * members) + to) * (sizeof(Ring) + ring_bytes()));
  }
  [[nodiscard]] std::size_t total_bytes() const { return ring_offset(members, 0); }
};

struct Link {
  Bell* bell = nullptr;
  Ring* out = nullptr;
  Ring* in = nullptr;
  std::deque<std::span<const std::byte>> sends;
  std::deque<std::span<std::byte>> receives;
};

class SharedMemoryTransport final : public Transport {
 public:
  SharedMemoryTransport(std::byte* segment, const std::vector<int>& members, int rank)
      : segment_(segment), layout_{members.size()}, capacity_(layout_.ring_bytes()) {
    const auto own = static_cast<std::size_t>(std::ranges::find(members, rank) - members.begin());
    auto* const bells = reinterpret_cast<Bell*>(segment);
    bell_ = &bells[own];
    for (std::size_t other = 0; other < members.size(); ++other) {
      if (other == own) continue;
      links_[members[other]] = {.bell = &bells[other],
                                .out = reinterpret_cast<Ring*>(segment + layout_.ring_offset(own, other)),
                                .in = reinterpret_cast<Ring*>(segment + layout_.ring_offset(other, own))};
    }
  }
  ~SharedMemoryTransport() override { munmap(segment_, layout_.total_bytes()); }

  void send(int rank, std::span<const std::byte> message) override {
    if (!message.empty()) links_.at(rank).sends.push_back(message);
  }

  void receive(int rank, std::span<std::byte> message) override {
    if (!message.empty()) links_.at(rank).receives.push_back(message);
  }

  void expect_piece(int /*rank*/, std::size_t /*bytes*/) override {}

  std::span<const std::byte> borrow(int rank, std::size_t left) override {
    Link& link = links_.at(rank);
    advance_until([&] { return !readable(link, left).empty(); });
    const std::span<const std::byte> bytes = readable(link, left);
    lender_ = &link;
    lent_bytes_ = bytes.size();
    return bytes;
  }

  void finish() override {
    advance_until([this] {
      return std::ranges::all_of(
          links_, [](const auto& entry) { return entry.second.sends.empty() && entry.second.receives.empty(); });
    });
  }

  [[nodiscard]] bool advances_in_background() const override { return false; }

  void interrupt() override {
    interrupted_ = true;
    bell_->ring();
  }

 private:
  [[nodiscard]] std::span<const std::byte> readable(const Link& link, std::size_t wanted) const {
    const std::uint64_t read = link.in->read;
    const std::size_t offset = read % capacity_;
    return {link.in->bytes() + offset,
            std::min<std::size_t>({wanted, link.in->written - read, capacity_ - offset, chunk_bytes})};
  }

  void consume(const Link& link, std::size_t bytes) const {
    Ring& ring = *link.in;
    const std::uint64_t read = ring.read += padded(bytes);
    // Waking the writer only once half is free saves most context switches.
    if (ring.written - read <= capacity_ / 2 && ring.writer_wants_room.exchange(false)) link.bell->ring();
  }

  /// Fills the ring as far as there is room.
  void write(Link& link) const {
    Ring& ring = *link.out;
    const std::uint64_t before = ring.written;
    while (!link.sends.empty()) {
      const std::uint64_t written = ring.written;
      if (written - ring.read == capacity_) {
        // Asking first, and looking again, leaves no moment in which the reader frees room and wakes nobody.
        ring.writer_wants_room = true;
        if (written - ring.read == capacity_) break;
      }
      std::span<const std::byte>& message = link.sends.front();
      const std::size_t offset = written % capacity_;
      const auto bytes =
          std::min<std::size_t>({message.size(), capacity_ - (written - ring.read), capacity_ - offset, chunk_bytes});
      std::memcpy(ring.bytes() + offset, message.data(), bytes);
      ring.written = written + padded(bytes);
      message = message.subspan(bytes);
      if (message.empty()) link.sends.pop_front();
      if (ring.written - before >= capacity_ / 2) link.bell->ring();
    }
    if (ring.written != before) link.bell->ring();
  }

  /// Takes one chunk at most, so that writing keeps pace. Returns whether there was one.
  bool read(Link& link) const {
    if (link.receives.empty()) return false;
    std::span<std::byte>& message = link.receives.front();
    const std::span<const std::byte> bytes = readable(link, message.size());
    if (bytes.empty()) return false;
    std::memcpy(message.data(), bytes.data(), bytes.size());
    consume(link, bytes.size());
    message = message.subspan(bytes.size());
    if (message.empty()) link.receives.pop_front();
    return true;
  }

  template <class Done>
  void advance_until(Done done) {
    if (lender_ != nullptr) consume(*std::exchange(lender_, nullptr), lent_bytes_);
    while (true) {
      const std::uint32_t seen = bell_->rings;
      if (interrupted_) throw PeerLost("a transfer was abandoned");
      bool more = false;
      for (auto& [rank, link] : links_) {
        write(link);
        more = read(link) || more;
      }
      if (done()) return;
      if (!more) bell_->sleep_unless_rung_since(seen);
    }
  }

  std::byte* segment_;
  MappingLayout layout_;
  std::size_t capacity_;
  Bell* bell_ = nullptr;
  std::map<int, Link> links_;
  Link* lender_ = nullptr;
  std::size_t lent_bytes_ = 0;
  std::atomic<bool> interrupted_ = false;
};

}  // namespace

Descriptor create_shared_memory(int members) {
  const std::size_t bytes = MappingLayout{static_cast<std::size_t>(members)}.total_bytes();
  // A limit on file sizes covers this memory too, and passing it raises a signal.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < bytes) return {};
  Descriptor segment(memfd_create("zerotrain-rings", MFD_CLOEXEC));
  if (!segment || ftruncate(segment.get(), static_cast<off_t>(bytes)) != 0) return {};
  return segment;
}

std::string path_for_neighbours(const Descriptor& segment) {
  return fmt::format("/proc/{}/fd/{}", getpid(), segment.get());
}

std::unique_ptr<Transport> open_shared_memory(const std::string& path, const std::vector<int>& members, int rank) {
  const std::size_t bytes = MappingLayout{members.size()}.total_bytes();
  const Descriptor segment(open(path.c_str(), O_RDWR | O_CLOEXEC));
  struct stat status{};
  if (!segment || fstat(segment.get(), &status) != 0 || std::cmp_not_equal(status.st_size, bytes)) return nullptr;
  void* const memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, segment.get(), 0);
  if (memory == MAP_FAILED) return nullptr;
  return std::make_unique<SharedMemoryTransport>(static_cast<std::byte*>(memory), members, rank);
}

}  // namespace zt
