#include "comm/rendezvous/session.hpp"

#include <algorithm>

#include "comm/cpu/connect.hpp"
#include "comm/rendezvous/agreement.hpp"
#include "comm/rendezvous/lifeline.hpp"

namespace zt {
namespace {

/// How long a rank that lost a peer waits to hear why, before it reports the loss itself.
constexpr double cause_wait_seconds = 5;

std::string rank_name(int rank) { return fmt::format("rank {} on {}", rank, host_name()); }

}  // namespace

struct Session::State {
  RankEnvironment environment;
  SessionOptions options;
  std::optional<Store> store;
  /// Kept until the end, because closing a Gloo socket resets it, under a peer that may still be reading.
  std::vector<std::shared_ptr<Transport>> transports;
  std::unique_ptr<Lifeline> lifeline;
  Pulse lone_pulse;
  std::jthread lone_watchdog;
  int connections = 0;

  Pulse& pulse() { return lifeline ? lifeline->pulse() : lone_pulse; }
  [[nodiscard]] bool one_node() const { return environment.local_world_size == environment.world_size; }
  void meet();
  void count_neighbours(int earlier_starts);
  void watch_alone(const std::stop_token& ended);
};

/// What the coordinator does for several ranks.
void Session::State::watch_alone(const std::stop_token& ended) {
  const Timing timing{options.timeout_seconds};
  AwakeClock clock;
  std::int64_t advances = 0;
  double advanced_at = 0;
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any never;
  while (!never.wait_for(lock, ended, std::chrono::milliseconds(timing.beat_milliseconds()),
                         [&] { return ended.stop_requested(); })) {
    const double now = clock.now();
    const Activity activity{lone_pulse.phase, lone_pulse.step, lone_pulse.instruction};
    if (const std::int64_t count = lone_pulse.advances; std::exchange(advances, count) != count || !activity.timed())
      advanced_at = now;
    if (now - advanced_at <= timing.limit_seconds()) continue;
    options.on_failure({exit_failed, 0, true, describe_hang(rank_name(0), activity, false, timing)});
    return;
  }
}

void Session::State::meet() {
  Patience patience(options.meeting_seconds.value_or(options.timeout_seconds), options.stop_requested);
  const Endpoint master{environment.master_address, environment.master_port};
  store = environment.rank == 0 && !environment.store_exists ? Store::serve(listen_on(master), patience)
                                                             : Store::connect(master.host, master.port, patience);
  // An elastic torchrun also starts ranks again when nodes come and go, and does not count that as a restart.
  const int earlier_starts = environment.rank == 0 ? store->increment("zerotrain/starts", patience) - 1 : 0;
  lifeline = std::make_unique<Lifeline>(*store,
                                        LifelineOptions{.index = environment.rank,
                                                        .size = environment.world_size,
                                                        .noun = "rank",
                                                        .name = rank_name(environment.rank),
                                                        .one_host = one_node() || is_loopback(master.host),
                                                        .timeout_seconds = options.timeout_seconds,
                                                        .on_failure = options.on_failure},
                                        patience);
  count_neighbours(earlier_starts);
}

void Session::State::count_neighbours(int earlier_starts) {
  const Fields own{machine_identity(), namespace_identity("net"),
                   std::to_string(std::max(earlier_starts, environment.restart_count))};
  const Fields all = lifeline->gather(pack(own));
  const bool count_local = environment.local_world_size == 0;
  environment.ranks_on_machine = 0;
  for (int rank = 0; rank < environment.world_size; ++rank) {
    const Fields other = unpack(all.at(rank));
    if (other.at(0) == own[0]) ++environment.ranks_on_machine;
    if (count_local && rank == environment.rank && environment.local_rank < 0) {
      environment.local_rank = environment.local_world_size;
    }
    if (count_local && other.at(1) == own[1]) ++environment.local_world_size;
    environment.restart_count = std::max(environment.restart_count, std::stoi(other.at(2)));
  }
}

Session::Session(RankEnvironment environment, SessionOptions options) : state_(std::make_unique<State>()) {
  state_->environment = std::move(environment);
  state_->options = std::move(options);
  if (world_size() > 1) {
    state_->meet();
  } else {
    state_->environment.local_world_size = 1;
    if (state_->options.on_failure) {
      state_->lone_watchdog = std::jthread([this](const std::stop_token& ended) { state_->watch_alone(ended); });
    }
  }
  state_->environment.local_rank = std::max(state_->environment.local_rank, 0);
}

Session::~Session() = default;

const RankEnvironment& Session::environment() const { return state_->environment; }

std::vector<std::string> Session::gather_all(std::string_view text) {
  return state_->lifeline ? state_->lifeline->gather(text) : Fields{std::string(text)};
}

std::string Session::broadcast(std::string_view text) { return gather_all(rank() == 0 ? text : "").at(0); }

void Session::barrier() { gather_all(""); }

void Session::compare(const Facts& facts) {
  require_agreement(facts, {"rank", rank(), [this](std::string_view text) { return gather_all(text); }});
}

std::unique_ptr<Communicator> Session::connect(const Teams& teams, std::optional<int> cuda_device) {
  const RankPhase before = state_->pulse().phase;
  set_activity(RankPhase::connecting);
  barrier();
  const std::string key_prefix =
      fmt::format("zerotrain/{}/{}", state_->lifeline ? state_->lifeline->token() : "", state_->connections++);
  std::unique_ptr<Communicator> communicator;
  if (cuda_device) {
    communicator = connect_nccl(state_->store, key_prefix, teams, rank(), *cuda_device, state_->pulse());
  } else {
    const Routes routes = state_->store ? find_routes(*this, *state_->store, key_prefix) : Routes(1);
    state_->transports.insert(state_->transports.end(), routes.begin(), routes.end());
    communicator = make_cpu_communicator(rank(), teams, routes, state_->pulse());
    exercise(*communicator, teams);
  }
  set_activity(before);
  return communicator;
}

void Session::set_activity(RankPhase phase, std::int64_t step, std::int64_t instruction) {
  Pulse& pulse = state_->pulse();
  pulse.phase.store(phase, std::memory_order_relaxed);
  pulse.step.store(step, std::memory_order_relaxed);
  pulse.instruction.store(instruction, std::memory_order_relaxed);
  pulse.advances.fetch_add(1, std::memory_order_relaxed);
}

bool Session::stop_requested() const { return state_->options.stop_requested && state_->options.stop_requested(); }

void Session::fail(const std::exception& error) {
  if (const auto* known = dynamic_cast<const JobFailed*>(&error)) throw JobFailed(known->failure);
  const bool bad_input = dynamic_cast<const InputError*>(&error) != nullptr;
  const bool out_of_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
  Failure failure{.status = bad_input ? exit_bad_input : exit_failed,
                  .rank = rank(),
                  .silent = dynamic_cast<const PeerLost*>(&error) != nullptr,
                  .message = out_of_memory ? "out of memory" : error.what()};
  // LibTorch appends a stack trace.
  failure.message.resize(std::min(failure.message.size(), failure.message.find("\nException raised from")));
  if (!bad_input) {
    failure.message = fmt::format("{} failed: {}", rank_name(rank()), failure.message);
  } else if (!state_->one_node()) {
    failure.message += fmt::format(" (seen by {})", rank_name(rank()));
  }

  if (Lifeline* lifeline = state_->lifeline.get()) {
    if (failure.silent) lifeline->await_failure(cause_wait_seconds);
    lifeline->report(failure);
    // If the coordinator has stalled, the watchdog answers instead, within the timeout.
    const std::optional<Failure> first = lifeline->await_failure(state_->options.timeout_seconds + cause_wait_seconds);
    if (first) throw JobFailed(*first);
  }
  if (state_->options.on_failure) state_->options.on_failure(failure);
  throw JobFailed(failure);
}

void Session::finish() {
  set_activity(RankPhase::finishing);
  if (state_->lifeline) state_->lifeline->leave();
}

}  // namespace zt
