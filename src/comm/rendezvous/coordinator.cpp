#include "comm/rendezvous/coordinator.hpp"

#include <fmt/ranges.h>
#include <sys/socket.h>

#include <array>
#include <list>

#include "comm/rendezvous/channel.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

constexpr std::size_t hello_limit_bytes = 4096;
/// A member says hello as it connects, and tries again if it is dropped. Others must not use up the descriptors.
constexpr double hello_limit_seconds = 2;
constexpr std::size_t most_strangers = 64;
/// How long a member's refusal to start is held back for those that are just starting.
constexpr double latecomer_seconds = 10;

struct Stranger {
  Channel channel;
  double arrived_at = 0;
};

std::string words_for(const Activity& activity) {
  constexpr std::array names{"starting", "loading", "connecting", "training", "validating", "saving", "finishing"};
  if (activity.phase == RankPhase::starting) return "";
  std::string doing = fmt::format(" while {}", names.at(static_cast<std::size_t>(activity.phase)));
  if (activity.step == 0 || !activity.timed()) return doing;
  return fmt::format("{} (step {}, instruction {})", doing, activity.step, activity.instruction);
}

struct Member {
  std::optional<Channel> channel;
  std::string name;
  std::size_t bytes_heard = 0;
  double heard_at = 0;
  double advanced_at = 0;

  Activity activity;
  std::int64_t advances = 0;
  bool awaits_transfer = false;
  TransferProgress transfers;

  std::optional<std::string> contribution;
  bool left = false;

  [[nodiscard]] bool waits() const { return awaits_transfer || contribution.has_value() || left; }
};

class Coordinator {
 public:
  Coordinator(CoordinatorOptions options, Patience patience)
      : options_(std::move(options)), patience_(std::move(patience)), members_(options_.size) {}

  void serve(const Descriptor& listener) {
    while (!last_message_ || (arrived_ < options_.size && now_ < hold_until_)) {
      sleep(listener.get());
      now_ = clock_.now();
      admit(listener);
      for (int index = 0; index < options_.size; ++index) listen_to(index);
      complete_gather();
      if (now_ < next_beat_at_) continue;
      next_beat_at_ = now_ + options_.timing.beat_seconds();
      tell_all({"beat"});
      check_arrivals();
      check_stalls();
    }
    tell_all(*last_message_);
    flush();
  }

 private:
  void sleep(int listener) {
    std::vector<pollfd> watched{{listener, POLLIN, 0}};
    for (const Stranger& stranger : strangers_) watched.push_back(stranger.channel.interest());
    for (const Member& member : members_) {
      if (member.channel) watched.push_back(member.channel->interest());
    }
    poll(watched.data(), watched.size(), options_.timing.beat_milliseconds());
  }

  void tell_all(const Fields& message) {
    // The coordinator's own process hears last, because it may exit at once.
    for (auto member = members_.rbegin(); member != members_.rend(); ++member) {
      if (member->channel) member->channel->send(message);
    }
  }

  void flush() {
    const double deadline = now_ + 1;
    for (Member& member : members_) {
      while (member.channel && !member.channel->flushed() && !member.channel->closed() && clock_.now() < deadline) {
        pollfd watched = member.channel->interest();
        poll(&watched, 1, options_.timing.beat_milliseconds());
        member.channel->advance();
      }
    }
  }

  void fail(const Failure& failure) {
    if (!last_message_) last_message_ = Fields{"fail", pack(failure)};
  }

  void blame(const Member& member, std::string message) {
    fail({exit_failed, static_cast<int>(&member - members_.data()), true, std::move(message)});
  }

  void admit(const Descriptor& listener) {
    strangers_.remove_if([this](Stranger& stranger) { return is_settled(stranger); });
    while (Descriptor socket{accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
      strangers_.push_back({Channel(std::move(socket)), now_});
      if (strangers_.size() <= most_strangers) continue;
      is_settled(strangers_.front());
      strangers_.pop_front();
    }
  }

  /// Seats one that has said hello. Returns whether there is no more to wait for.
  bool is_settled(Stranger& stranger) {
    Channel& channel = stranger.channel;
    channel.advance();
    const std::optional<Fields> hello = channel.receive();
    if (!hello) {
      return channel.closed() || channel.bytes_read() > hello_limit_bytes ||
             now_ - stranger.arrived_at > hello_limit_seconds;
    }
    if (hello->size() == 5 && hello->at(0) == "hello" && hello->at(1) == options_.token) seat(channel, *hello);
    return true;
  }

  void seat(Channel& channel, const Fields& hello) {
    const int index = std::stoi(hello[2]);
    const std::string& name = hello[4];
    std::string conflict;
    if (std::stoi(hello[3]) != options_.size || index >= options_.size) {
      conflict = fmt::format("{0} was started for {1} {2}s, but {2} 0 for {3}; start all alike", name, hello[3],
                             options_.noun, options_.size);
    } else if (members_.at(index).channel) {
      conflict = fmt::format("{0} {1} was started twice, as {2} and as {3}; give each {0} its own number",
                             options_.noun, index, members_[index].name, name);
    }
    channel.send({"welcome"});
    if (conflict.empty()) {
      members_[index] = {.channel = std::move(channel), .name = name, .heard_at = now_, .advanced_at = now_};
      ++arrived_;
      return;
    }
    const Failure refusal{exit_bad_input, 0, false, conflict};
    channel.send({"fail", pack(refusal)});
    // A latecomer must not end a job that is complete without it.
    if (arrived_ < options_.size) fail(refusal);
  }

  void listen_to(int index) {
    Member& member = members_[index];
    if (!member.channel) return;
    Channel& channel = *member.channel;
    channel.advance();
    if (std::exchange(member.bytes_heard, channel.bytes_read()) != channel.bytes_read()) member.heard_at = now_;
    while (const std::optional<Fields> message = channel.receive()) handle(member, *message);
    if (channel.closed()) blame(member, describe_death(member.name, member.activity));
  }

  void handle(Member& member, const Fields& message) {
    const std::string& kind = message.at(0);
    if (kind == "beat") {
      member.activity = {static_cast<RankPhase>(std::stoi(message.at(1))), std::stoll(message.at(2)),
                         std::stoll(message.at(3))};
      const std::int64_t advances = std::stoll(message.at(4));
      if (std::exchange(member.advances, advances) != advances) member.advanced_at = now_;
      member.awaits_transfer = message.at(5) != "0";
      member.transfers = unpack_progress(message.at(6));
    } else if (kind == "gather") {
      member.contribution = message.at(1);
      member.advanced_at = now_;
    } else if (kind == "announce") {
      tell_all(message);
    } else if (kind == "fail") {
      if (!last_message_) hold_until_ = now_ + latecomer_seconds;
      fail(unpack_failure(message.at(1)));
    } else if (kind == "leave") {
      member.left = true;
    }
  }

  void complete_gather() {
    if (last_message_) return;
    const auto gone = std::ranges::find_if(members_, &Member::left);
    const bool gathering =
        std::ranges::any_of(members_, [](const Member& one) { return one.contribution.has_value(); });
    if (gone != members_.end() && gathering) {
      blame(*gone, fmt::format("{} finished while the others still wait for it", gone->name));
    } else if (std::ranges::all_of(members_, &Member::left)) {
      last_message_ = Fields{"end"};
    } else if (std::ranges::all_of(members_, [](const Member& one) { return one.contribution.has_value(); })) {
      Fields gathered{"gathered"};
      for (Member& member : members_) {
        gathered.push_back(std::exchange(member.contribution, std::nullopt).value_or(""));
        member.advanced_at = now_;
      }
      tell_all(gathered);
    }
  }

  void check_arrivals() {
    if (arrived_ == options_.size || !patience_.exhausted()) return;
    std::vector<int> missing;
    for (int index = 0; index < options_.size && missing.size() < 8; ++index) {
      if (!members_[index].channel) missing.push_back(index);
    }
    fail({patience_.stopping() ? exit_stopped : exit_failed, missing.front(), true,
          fmt::format("{0} {1} did not join within {2} ({3} of {4} {0}s did); see its own output, check the master's "
                      "address and port, or raise launch.timeout_seconds",
                      options_.noun, fmt::join(missing, ", "), format_duration(patience_.limit_seconds()), arrived_,
                      options_.size)});
  }

  /// The member whose `moment` lies furthest back, among those that qualify.
  template <class Qualifies>
  const Member* oldest(double Member::* moment, Qualifies qualifies) const {
    const Member* found = nullptr;
    for (const Member& member : members_) {
      if (member.channel && qualifies(member) && (found == nullptr || member.*moment < found->*moment)) found = &member;
    }
    return found;
  }

  /// The member that holds up the job though its heart beats.
  const Member* find_hung() {
    // One rank's slow save excuses all.
    const bool excused =
        arrived_ < options_.size ||
        std::ranges::any_of(members_, [](const Member& one) { return !one.activity.timed() && !one.waits(); });
    if (excused) {
      for (Member& member : members_) member.advanced_at = now_;
    }
    const auto overdue = [this](const Member& one) { return now_ - one.advanced_at > options_.timing.limit_seconds(); };
    const Member* working = oldest(&Member::advanced_at, [](const Member& one) { return !one.waits(); });
    if (working != nullptr) return overdue(*working) ? working : nullptr;
    if (!std::ranges::all_of(members_, overdue)) return nullptr;
    const Member* at_the_fault =
        oldest(&Member::advanced_at, [this](const Member& one) { return is_in_a_transfer_that_all_have_begun(one); });
    return at_the_fault != nullptr ? at_the_fault
                                   : oldest(&Member::advanced_at, [](const Member& one) { return !one.left; });
  }

  /// Such a member waits for no other, so its link has stopped.
  [[nodiscard]] bool is_in_a_transfer_that_all_have_begun(const Member& member) const {
    const auto someone_lags = [&](const std::string& lane) {
      return std::ranges::any_of(members_, [&](const Member& other) {
        const auto theirs = other.transfers.begun.find(lane);
        return theirs != other.transfers.begun.end() && theirs->second < member.transfers.begun.at(lane);
      });
    };
    return !member.transfers.lanes.empty() && std::ranges::none_of(member.transfers.lanes, someone_lags);
  }

  void check_stalls() {
    const Member* quietest = oldest(&Member::heard_at, [](const Member&) { return true; });
    if (quietest == nullptr) return;
    const Member* hung = find_hung();
    // A stopped process ceases to advance just before its last heartbeat; silence is then the better explanation.
    if (now_ - quietest->heard_at > options_.timing.limit_seconds() / (hung != nullptr ? 2 : 1)) {
      blame(*quietest, describe_silence(quietest->name, quietest->activity, options_.timing));
    } else if (hung != nullptr) {
      const std::string& state = hung->transfers.state;
      blame(*hung, describe_hang(hung->name, hung->activity, hung->waits(), options_.timing) +
                       (state.empty() ? "" : "; " + state));
    }
  }

  CoordinatorOptions options_;
  Patience patience_;
  std::vector<Member> members_;
  std::list<Stranger> strangers_;
  int arrived_ = 0;
  AwakeClock clock_;
  double now_ = 0;
  double next_beat_at_ = 0;
  double hold_until_ = 0;
  std::optional<Fields> last_message_;
};

}  // namespace

void run_coordinator(const Descriptor& listener, const CoordinatorOptions& options, const Patience& patience) {
  Coordinator(options, patience).serve(listener);
}

std::string describe_death(const std::string& name, const Activity& activity) {
  return fmt::format("{} died{}: its process was killed or crashed", name, words_for(activity));
}

std::string describe_silence(const std::string& name, const Activity& activity, const Timing& timing) {
  return fmt::format(
      "{} stalled{}: no heartbeat within launch.timeout_seconds = {}; its process is stopped, or its "
      "host or network is down",
      name, words_for(activity), timing.timeout_seconds);
}

std::string describe_hang(const std::string& name, const Activity& activity, bool all_wait, const Timing& timing) {
  return fmt::format("{} stalled{}: {} within launch.timeout_seconds = {}; raise it if the work is that slow", name,
                     words_for(activity),
                     all_wait ? "all ranks wait for transfers, and none ended" : "it lives, but made no progress",
                     timing.timeout_seconds);
}

}  // namespace zt
