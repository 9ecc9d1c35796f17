// Collectives built from a transport's messages. Gloo's own are several times slower, and add in another order.

#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>

#include "comm/cpu/connect.hpp"
#include "comm/cpu/sum.hpp"
#include "comm/transfer.hpp"

namespace zt {
namespace {

/// An all-reduce is shared out in multiples of this, so that a small one passes through one member alone.
constexpr std::int64_t share_elements = 4096;

void copy(Elements from, Elements into) {
  if (from.data != into.data && from.count > 0) std::memcpy(into.data, from.data, bytes_of(from).size());
}

/// Runs one transfer at a time, to its end.
class Collectives {
 public:
  explicit Collectives(Routes routes) : routes_(std::move(routes)) {
    for (const auto& route : routes_) {
      if (route && std::ranges::find(transports_, route.get()) == transports_.end()) transports_.push_back(route.get());
    }
  }

  void run(const Transfer& transfer, const std::vector<int>& team) {
    switch (transfer.kind) {
      case Transfer::Kind::all_reduce:
        all_reduce(transfer, team);
        break;
      case Transfer::Kind::reduce_scatter:
        reduce_scatter(transfer, team);
        break;
      case Transfer::Kind::all_gather:
        all_gather(transfer, team);
        break;
      case Transfer::Kind::exchange:
        exchange(transfer, team);
        break;
    }
  }

  void interrupt() {
    for (Transport* transport : transports_) transport->interrupt();
  }

 private:
  void finish() {
    // Gloo advances on its own thread, and shared memory only inside its calls, so that must come first.
    for (const bool in_background : {false, true}) {
      for (Transport* transport : transports_) {
        if (transport->advances_in_background() == in_background) transport->finish();
      }
    }
  }

  void all_reduce(Transfer transfer, const std::vector<int>& team) {
    const std::int64_t share = round_up(ceil_div(transfer.whole.count, std::ssize(team)), share_elements);
    std::vector<std::int64_t> bounds(team.size() + 1);
    for (std::int64_t i = 0; i < std::ssize(bounds); ++i) bounds[i] = std::min(i * share, transfer.whole.count);
    transfer.bounds = bounds;
    transfer.part = transfer.part_of(transfer.member);
    reduce_scatter(transfer, team);
    all_gather(transfer, team);
  }

  void reduce_scatter(const Transfer& transfer, const std::vector<int>& team) {
    const Elements own = transfer.part_of(transfer.member);
    const std::int64_t piece_elements = static_cast<std::int64_t>(piece_bytes) / size_of(own.dtype);
    const auto piece_at = [&](std::int64_t begin) { return Range{begin, std::min(begin + piece_elements, own.count)}; };
    for (int member = 0; member < std::ssize(team); ++member) {
      if (member != transfer.member) routes_[team[member]]->send(team[member], bytes_of(transfer.part_of(member)));
    }
    for (std::int64_t begin = 0; begin < own.count; begin += piece_elements) {
      for (const int rank : team) {
        if (routes_[rank]) routes_[rank]->expect_piece(rank, bytes_of(own.slice(piece_at(begin))).size());
      }
    }
    for (std::int64_t begin = 0; begin < own.count; begin += piece_elements) {
      sum_piece(own.slice(piece_at(begin)), transfer.part.slice(piece_at(begin)), team, transfer.member);
    }
    finish();
  }

  /// Calls `use(range, elements)` for each run of a peer's piece, straight from where it arrived.
  template <class Use>
  void for_each_run(int rank, Elements like, Use use) {
    for (std::int64_t done = 0; done < like.count;) {
      const auto bytes = routes_[rank]->borrow(rank, bytes_of(like.slice({done, like.count})).size());
      const std::int64_t count = std::ssize(bytes) / size_of(like.dtype);
      use(Range{done, done + count}, Elements{const_cast<std::byte*>(bytes.data()), like.dtype, count});
      done += count;
    }
  }

  /// Leaves ((m0 + m1) + m2) + ... in `result`, which may be `own`.
  void sum_piece(Elements own, Elements result, const std::vector<int>& team, int own_member) {
    // Addition commutes, so the second member too can start from its own values, with no copy.
    const int first = own_member == 1 ? 1 : 0;
    Elements sum = own;
    if (first != own_member) {
      sum.data = first_term_.get();
      for_each_run(team[0], own, [&](Range run, Elements term) { copy(term, sum.slice(run)); });
    }
    for (int added = 1; added < std::ssize(team); ++added) {
      const int member = added == first ? 0 : added;
      const bool last = added + 1 == std::ssize(team);
      const Elements into = last ? result : Elements{partial_sum_.get(), sum_dtype(own.dtype), own.count};
      if (member == own_member) {
        add_term(sum, own, into);
      } else {
        for_each_run(team[member], own,
                     [&](Range run, Elements term) { add_term(sum.slice(run), term, into.slice(run)); });
      }
      sum = into;
    }
    copy(sum, result);
  }

  void all_gather(const Transfer& transfer, const std::vector<int>& team) {
    for (int member = 0; member < std::ssize(team); ++member) {
      if (member == transfer.member) continue;
      routes_[team[member]]->receive(team[member], bytes_of(transfer.part_of(member)));
      routes_[team[member]]->send(team[member], bytes_of(transfer.part));
    }
    copy(transfer.part, transfer.part_of(transfer.member));
    finish();
  }

  void exchange(const Transfer& transfer, const std::vector<int>& team) {
    std::deque<Elements> to_self;
    for (const Parcel& parcel : transfer.sends) {
      const int rank = team.at(parcel.peer);
      routes_[rank] ? routes_[rank]->send(rank, bytes_of(parcel.data)) : to_self.push_back(parcel.data);
    }
    for (const Parcel& parcel : transfer.receives) {
      const int rank = team.at(parcel.peer);
      if (routes_[rank]) {
        routes_[rank]->receive(rank, bytes_of(parcel.data));
        continue;
      }
      expect(!to_self.empty() && to_self.front().bytes() == parcel.data.bytes(),
             "a rank sends what it awaits of itself");
      copy(to_self.front(), parcel.data);
      to_self.pop_front();
    }
    expect(to_self.empty(), "a rank receives what it sends itself");
    finish();
  }

  Routes routes_;
  std::vector<Transport*> transports_;
  // Teams of two never touch these pages.
  std::unique_ptr<std::byte[]> first_term_ = std::make_unique_for_overwrite<std::byte[]>(piece_bytes);
  std::unique_ptr<std::byte[]> partial_sum_ = std::make_unique_for_overwrite<std::byte[]>(2 * piece_bytes);
};

class CpuCommunicator final : public QueueingCommunicator {
 public:
  CpuCommunicator(int rank, const Teams& teams, const Routes& routes, Pulse& pulse)
      : QueueingCommunicator(rank, teams), collectives_(routes), pulse_(&pulse) {
    if (routes.size() > 1) progress_ = std::thread([this] { make_progress(); });
  }

  ~CpuCommunicator() override {
    if (!progress_.joinable()) return;
    {
      const std::scoped_lock lock(mutex_);
      closing_ = true;
      if (finished_ < started_) collectives_.interrupt();
    }
    queued_.notify_one();
    progress_.join();
  }

  void wait(Ticket ticket) override {
    const Waiting waiting(*pulse_);
    std::unique_lock lock(mutex_);
    expect(ticket < started_, "only a started transfer is awaited");
    awaited_ = ticket;
    done_.wait(lock, [&] { return finished_ > ticket || error_; });
    if (finished_ <= ticket) std::rethrow_exception(error_);
  }

 private:
  Ticket start(Transfer transfer) override {
    if (!progress_.joinable()) {
      collectives_.run(transfer, members(transfer.team));
      finished_ = ++started_;
      return started_ - 1;
    }
    std::unique_lock lock(mutex_);
    queue_.push_back(std::move(transfer));
    const Ticket ticket = started_++;
    lock.unlock();
    queued_.notify_one();
    return ticket;
  }

  void make_progress() {
    std::unique_lock lock(mutex_);
    while (!error_) {
      queued_.wait(lock, [this] { return closing_ || !queue_.empty(); });
      if (closing_) return;
      const Transfer transfer = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      std::exception_ptr error;
      try {
        collectives_.run(transfer, members(transfer.team));
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      error_ = error;
      if (!error) ++finished_;
      if (error || finished_ == awaited_ + 1) done_.notify_one();
    }
  }

  Collectives collectives_;
  Pulse* pulse_;

  std::mutex mutex_;
  std::condition_variable queued_;
  std::condition_variable done_;
  std::deque<Transfer> queue_;
  Ticket started_ = 0;
  Ticket finished_ = 0;
  Ticket awaited_ = -1;
  std::exception_ptr error_;
  bool closing_ = false;
  std::thread progress_;
};

}  // namespace

std::unique_ptr<Communicator> make_cpu_communicator(int rank, const Teams& teams, const Routes& routes, Pulse& pulse) {
  return std::make_unique<CpuCommunicator>(rank, teams, routes, pulse);
}

}  // namespace zt
