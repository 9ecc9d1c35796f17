#include "tests/comm/hostile.hpp"

#include <array>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "comm/cpu/sum.hpp"
#include "comm/transfer.hpp"
#include "support/random.hpp"

// Only a rank's own thread touches its memory, and only inside its calls to the communicator. What a rank sees
// therefore depends on the seed and on its own calls, never on how the threads are scheduled.

namespace zt {
namespace {

using Bytes = std::vector<std::byte>;
using Kind = Transfer::Kind;

/// Unwinds a rank because another has failed. It is no std::exception, so that no handler in the rank stops it.
struct Abandoned {};

/// All ones is a NaN in every floating-point type.
void poison(Elements elements) { std::ranges::fill(bytes_of(elements), std::byte{0xff}); }

Bytes copy_of(Elements elements) { return {bytes_of(elements).begin(), bytes_of(elements).end()}; }

void fill(Elements into, const Bytes& from) { std::ranges::copy(from, bytes_of(into).begin()); }

std::string describe(const Transfer& transfer) {
  constexpr std::array kinds{"all-reduce", "reduce-scatter", "all-gather", "exchange"};
  std::string text =
      fmt::format("{} in team {}", kinds.at(static_cast<std::size_t>(transfer.kind)), static_cast<int>(transfer.team));
  if (transfer.kind != Kind::exchange) {
    text += fmt::format(" of {} x {}", transfer.whole.count, name_of(transfer.whole.dtype));
  }
  for (int member = 0; member + 1 < std::ssize(transfer.bounds); ++member) {
    text += fmt::format("{}{}", member == 0 ? " split " : "+", transfer.range_of(member).size());
  }
  for (const Parcel& parcel : transfer.sends) text += fmt::format(", to member {}", parcel.peer);
  for (const Parcel& parcel : transfer.receives) text += fmt::format(", from member {}", parcel.peer);
  return text;
}

/// One collective: what each member brought, and what it thinks the collective is.
struct Meeting {
  std::map<int, Bytes> inputs;
  std::string description;
};

struct Letter {
  Bytes bytes;
  bool taken = false;
};

using TeamKey = std::pair<Team, std::vector<int>>;
using PairKey = std::tuple<Team, int, int>;

/// What the ranks share, under one lock.
struct Network {
  std::uint64_t seed = 0;
  std::mutex mutex;
  std::condition_variable changed;
  std::map<TeamKey, std::shared_ptr<Meeting>> open_meetings;
  std::map<PairKey, std::deque<std::shared_ptr<Letter>>> letters;
  std::map<int, std::string> blocked;  ///< Ranks that found nothing to do since the last change, and what they await.
  std::size_t running = 0;
  std::exception_ptr error;

  void note_change() {
    blocked.clear();
    changed.notify_all();
  }
  [[nodiscard]] RunError failure(const std::string& text) const {
    return RunError("hostile communicator, seed {}: {}", seed, text);
  }
};

class HostileCommunicator final : public QueueingCommunicator {
 public:
  HostileCommunicator(Network& network, int rank, const Teams& teams)
      : QueueingCommunicator(rank, teams),
        network_(&network),
        key_(mix(network.seed, static_cast<std::uint64_t>(rank))) {}

  void wait(Ticket ticket) override {
    expect(ticket < started_, "only a started transfer is awaited");
    unawaited_.erase(ticket);
    while (started_ - std::ssize(queue_) <= ticket) advance();
    advance_at_random();
  }

  void check_all_awaited() const {
    if (unawaited_.empty()) return;
    throw network_->failure(fmt::format("rank {} never awaited its transfer {}", rank(), *unawaited_.begin()));
  }

 private:
  Ticket start(Transfer transfer) override {
    for (const Parcel& parcel : transfer.receives) poison(parcel.data);
    if (transfer.kind == Kind::all_gather) {
      for (int member = 0; member + 1 < std::ssize(transfer.bounds); ++member) {
        const Elements part = transfer.part_of(member);
        if (member != transfer.member || part.data != transfer.part.data) poison(part);
      }
    }
    queue_.push_back(std::move(transfer));
    unawaited_.insert(started_++);
    advance_at_random();
    return started_ - 1;
  }

  void advance_at_random() {
    // Ranks range from those that do everything at the last moment to those that do nearly all at the first.
    const std::uint64_t eagerness = key_ % 4;
    while (!queue_.empty() && mix(key_, draws_++) % 4 < eagerness) advance();
  }

  /// Takes the oldest transfer half of its way: reads its inputs, or awaits its peers and writes its outputs.
  void advance() {
    std::unique_lock lock(network_->mutex);
    const Transfer& transfer = queue_.front();
    const bool collective = transfer.kind != Kind::exchange;
    has_read_ = !has_read_;
    if (has_read_) {
      collective ? join_meeting(transfer) : post_letters(transfer);
      network_->note_change();
      return;
    }
    if (collective) {
      await(lock, transfer, [&] { return meeting_->inputs.size() == members(transfer.team).size(); });
      write_result(transfer);
    } else {
      await(lock, transfer, [&] { return trade_letters(transfer); });
    }
    queue_.pop_front();
  }

  template <class Done>
  void await(std::unique_lock<std::mutex>& lock, const Transfer& transfer, Done done) {
    while (!done()) {
      if (network_->error) throw Abandoned{};
      network_->blocked[rank()] = describe(transfer);
      if (network_->blocked.size() == network_->running) {
        std::string text = "deadlock";
        for (const auto& [other, awaited] : network_->blocked)
          text += fmt::format("; rank {} awaits {}", other, awaited);
        throw network_->failure(text);
      }
      network_->changed.wait(lock);
    }
  }

  void join_meeting(const Transfer& transfer) {
    const TeamKey key{transfer.team, members(transfer.team)};
    std::shared_ptr<Meeting>& open = network_->open_meetings[key];
    if (!open || open->inputs.size() == key.second.size()) {
      open = std::make_shared<Meeting>(Meeting{.description = describe(transfer)});
    }
    if (open->description != describe(transfer)) {
      throw network_->failure(fmt::format("mismatch: rank {} starts {}, but rank {} started {}", rank(),
                                          describe(transfer), key.second.at(open->inputs.begin()->first),
                                          open->description));
    }
    meeting_ = open;
    meeting_->inputs[transfer.member] = copy_of(transfer.kind == Kind::all_gather ? transfer.part : transfer.whole);
    if (transfer.kind == Kind::all_reduce) poison(transfer.whole);
    if (transfer.kind == Kind::reduce_scatter) {
      const bool in_place = transfer.part.data == transfer.part_of(transfer.member).data;
      poison(in_place ? transfer.whole.slice({0, transfer.bounds.back() - transfer.bounds.front()}) : transfer.part);
    }
  }

  void write_result(const Transfer& transfer) {
    if (transfer.kind == Kind::all_gather) {
      for (const auto& [member, input] : meeting_->inputs) fill(transfer.part_of(member), input);
      return;
    }
    const Range range =
        transfer.kind == Kind::all_reduce ? Range{0, transfer.whole.count} : transfer.range_of(transfer.member);
    const Elements result = transfer.kind == Kind::all_reduce ? transfer.whole : transfer.part;
    const auto term = [&](int member) {
      return Elements{meeting_->inputs.at(member).data(), result.dtype, transfer.whole.count}.slice(range);
    };
    const auto size = static_cast<int>(meeting_->inputs.size());
    Bytes partial(static_cast<std::size_t>(result.count * size_of(sum_dtype(result.dtype))));
    Elements sum = term(0);
    if (size == 1) fill(result, copy_of(sum));
    for (int member = 1; member < size; ++member) {
      const Elements into =
          member + 1 == size ? result : Elements{partial.data(), sum_dtype(result.dtype), result.count};
      add_term(sum, term(member), into);
      sum = into;
    }
  }

  void post_letters(const Transfer& transfer) {
    posted_.clear();
    for (const Parcel& parcel : transfer.sends) {
      posted_.push_back(std::make_shared<Letter>(Letter{copy_of(parcel.data)}));
      network_->letters[{transfer.team, rank(), members(transfer.team).at(parcel.peer)}].push_back(posted_.back());
    }
    delivered_.assign(transfer.receives.size(), false);
  }

  /// Takes the letters that have come. Returns whether all have, and all of this rank's own were taken.
  bool trade_letters(const Transfer& transfer) {
    for (std::size_t i = 0; i < transfer.receives.size(); ++i) {
      const Parcel& parcel = transfer.receives[i];
      const int sender = members(transfer.team).at(parcel.peer);
      auto& box = network_->letters[{transfer.team, sender, rank()}];
      if (delivered_[i] || box.empty()) continue;
      if (std::ssize(box.front()->bytes) != parcel.data.bytes()) {
        throw network_->failure(fmt::format("mismatch: rank {} sends {} bytes, but rank {} receives {}", sender,
                                            box.front()->bytes.size(), rank(), parcel.data.bytes()));
      }
      fill(parcel.data, box.front()->bytes);
      box.front()->taken = true;
      box.pop_front();
      delivered_[i] = true;
      network_->note_change();
    }
    return std::ranges::count(delivered_, false) == 0 &&
           std::ranges::all_of(posted_, [](const auto& letter) { return letter->taken; });
  }

  Network* network_;
  std::uint64_t key_;
  std::uint64_t draws_ = 0;
  Ticket started_ = 0;
  std::set<Ticket> unawaited_;
  std::deque<Transfer> queue_;

  // The state of the oldest transfer.
  bool has_read_ = false;
  std::shared_ptr<Meeting> meeting_;
  std::vector<std::shared_ptr<Letter>> posted_;
  std::vector<bool> delivered_;
};

void run_rank(Network& network, int rank, const Teams& teams, const std::function<void(int, Communicator&)>& body) {
  std::exception_ptr error;
  try {
    HostileCommunicator communicator(network, rank, teams);
    body(rank, communicator);
    communicator.check_all_awaited();
  } catch (...) {
    error = std::current_exception();
  }
  const std::scoped_lock lock(network.mutex);
  if (!network.error) network.error = error;
  --network.running;
  network.note_change();
}

}  // namespace

void run_hostile(const std::vector<Teams>& teams, std::uint64_t seed,
                 const std::function<void(int rank, Communicator&)>& body) {
  Network network;
  network.seed = seed;
  network.running = teams.size();
  {
    std::vector<std::jthread> threads;
    threads.reserve(teams.size());
    for (int rank = 0; rank < std::ssize(teams); ++rank) {
      threads.emplace_back([&, rank] { run_rank(network, rank, teams[rank], body); });
    }
  }
  if (network.error) std::rethrow_exception(network.error);
}

}  // namespace zt
