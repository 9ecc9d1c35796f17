#define USE_C10D_GLOO

#include "comm/cpu/gloo.hpp"

#include <ATen/ops/from_blob.h>

#include <deque>
#include <mutex>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "comm/rendezvous/c10d_store.hpp"

namespace zt {
namespace {

/// How many expected pieces may be on their way while one is being added.
constexpr std::size_t scratch_slots = 4;

class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(c10::intrusive_ptr<c10d::Backend> backend) : backend_(std::move(backend)) {}

  void send(int rank, std::span<const std::byte> message) override {
    // LibTorch has no tensors over constant memory; Gloo only reads this one.
    start_in_pieces(Direction::out, rank, {const_cast<std::byte*>(message.data()), message.size()});
  }

  void receive(int rank, std::span<std::byte> message) override { start_in_pieces(Direction::in, rank, message); }

  void expect_piece(int rank, std::size_t bytes) override { expected_.push_back({rank, bytes}); }

  std::span<const std::byte> borrow(int /*rank*/, std::size_t /*left*/) override {
    while (!expected_.empty() && arriving_.size() < scratch_slots) {
      const std::span slot(&scratch_[(next_slot_++ % scratch_slots) * piece_bytes], expected_.front().bytes);
      arriving_.push_back(start(Direction::in, expected_.front().rank, slot));
      expected_.pop_front();
    }
    return await_oldest(arriving_);
  }

  void finish() override {
    while (!started_.empty()) await_oldest(started_);
  }

  [[nodiscard]] bool advances_in_background() const override { return true; }

  void interrupt() override {
    const std::scoped_lock lock(mutex_);
    interrupted_ = true;
    if (awaited_) awaited_->abort();
  }

 private:
  enum class Direction : std::uint8_t { in, out };
  struct Expected {
    int rank = 0;
    std::size_t bytes = 0;
  };
  struct Piece {
    int rank = 0;
    std::span<std::byte> memory;
    c10::intrusive_ptr<c10d::Work> work;
  };

  static PeerLost lost(int rank) { return PeerLost("the connection to rank {} broke", rank); }

  Piece start(Direction direction, int rank, std::span<std::byte> memory) {
    std::vector<at::Tensor> tensors{at::from_blob(memory.data(), {std::ssize(memory)}, at::kByte)};
    try {
      // One tag is enough: Gloo matches the messages of a pair and a tag in order.
      return {rank, memory,
              direction == Direction::out ? backend_->send(tensors, rank, 0) : backend_->recv(tensors, rank, 0)};
    } catch (const std::runtime_error&) {
      throw lost(rank);
    }
  }

  void start_in_pieces(Direction direction, int rank, std::span<std::byte> message) {
    for (std::size_t done = 0; done < message.size(); done += piece_bytes) {
      started_.push_back(start(direction, rank, message.subspan(done, std::min(piece_bytes, message.size() - done))));
    }
  }

  /// Returns false once interrupted.
  bool offer_to_interrupt(c10::intrusive_ptr<c10d::Work> work) {
    const std::scoped_lock lock(mutex_);
    awaited_ = std::move(work);
    return !interrupted_;
  }

  std::span<std::byte> await_oldest(std::deque<Piece>& pieces) {
    const Piece piece = pieces.front();
    try {
      if (offer_to_interrupt(piece.work) && piece.work->wait() && offer_to_interrupt(nullptr)) {
        pieces.pop_front();
        return piece.memory;
      }
    } catch (const std::runtime_error&) {
      throw lost(piece.rank);
    }
    throw lost(piece.rank);
  }

  std::unique_ptr<std::byte[]> scratch_ = std::make_unique_for_overwrite<std::byte[]>(scratch_slots * piece_bytes);
  c10::intrusive_ptr<c10d::Backend> backend_;
  std::size_t next_slot_ = 0;
  std::deque<Expected> expected_;
  std::deque<Piece> arriving_;
  std::deque<Piece> started_;

  std::mutex mutex_;
  c10::intrusive_ptr<c10d::Work> awaited_;
  bool interrupted_ = false;
};

}  // namespace

std::unique_ptr<Transport> make_gloo_transport(const Store& store, const std::string& key_prefix, int rank,
                                               int world_size, const std::string& address) {
  try {
    auto options = c10d::ProcessGroupGloo::Options::create(library_timeout);
    options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname(address));
    options->threads = 1;  // They only run Gloo's own collectives, which are not used.
    return std::make_unique<GlooTransport>(
        c10::make_intrusive<c10d::ProcessGroupGloo>(c10d_store(store, key_prefix), rank, world_size, options));
  } catch (const std::exception& error) {
    throw PeerLost(
        "Gloo could not connect the ranks from {} ({}); set GLOO_SOCKET_IFNAME to an interface that all "
        "nodes reach",
        address, first_line(error));
  }
}

}  // namespace zt
