#include "comm/rendezvous/lifeline.hpp"

#include <sys/eventfd.h>
#include <unistd.h>

#include <array>

#include "support/log.hpp"
#include "support/random.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

constexpr int retry_milliseconds = 10;

/// Where the coordinator listens. Each start overwrites it: torchrun keeps one store over restarts, and its nodes need
/// not agree on their number.
std::string coordinator_key(const LifelineOptions& options) { return "zerotrain/coordinator/" + options.noun; }

std::string new_token() {
  const auto time = static_cast<std::uint64_t>(std::chrono::system_clock::now().time_since_epoch().count());
  return fmt::format("{:016x}", mix(mix(time, static_cast<std::uint64_t>(getpid())), host_name()));
}

Fields beat(const Pulse& pulse) {
  const std::scoped_lock lock(pulse.mutex);
  return {"beat",
          std::to_string(static_cast<int>(pulse.phase.load())),
          std::to_string(pulse.step),
          std::to_string(pulse.instruction),
          std::to_string(pulse.advances),
          std::to_string(pulse.waits),
          pack(pulse.transfers)};
}

}  // namespace

Lifeline::Lifeline(const Store& store, LifelineOptions options, Patience& patience)
    : options_(std::move(options)), timing_{options_.timeout_seconds}, wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (options_.index == 0) start_coordinator(store, patience);
  try {
    while (!try_join(store, patience)) {
      if (patience.exhausted()) {
        throw RunError(
            "{} 0 did not join at {}:{} within {}; see its own output, check that no firewall lies between "
            "the nodes, or raise launch.timeout_seconds",
            options_.noun, store.address(), store.port(), format_duration(patience.limit_seconds()));
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(retry_milliseconds));
    }
  } catch (...) {
    if (coordinator_.joinable()) coordinator_.detach();  // It shares nothing, and ends when its own patience does.
    throw;
  }
  watchdog_ = std::thread([this] { watch(); });
}

Lifeline::~Lifeline() {
  {
    const std::scoped_lock lock(mutex_);
    ended_ = true;
  }
  eventfd_write(wake_.get(), 1);
  watchdog_.join();
  channel_.reset();
  if (coordinator_.joinable()) coordinator_.join();
}

void Lifeline::start_coordinator(const Store& store, Patience& patience) {
  const std::string own_host = options_.one_host ? std::string(loopback_address) : "";
  Descriptor listener = listen_on({own_host, 0});
  const CoordinatorOptions coordinator{new_token(), options_.size, options_.noun, timing_};
  const Fields card{coordinator.token, own_host, std::to_string(local_endpoint(listener).port), options_.name};
  store.set(coordinator_key(options_), pack(card), patience);
  coordinator_ = std::thread([listener = std::move(listener), coordinator, patience] {
    try {
      run_coordinator(listener, coordinator, patience);
    } catch (const std::exception& error) {
      log_error(error.what());  // The coordinator's sockets have closed, which ends all members.
    }
  });
}

bool Lifeline::try_join(const Store& store, Patience& patience) {
  const std::optional<std::string> packed = store.get(coordinator_key(options_), patience);
  if (!packed) return false;
  const Fields card = unpack(*packed);
  token_ = card.at(0);
  coordinator_name_ = card.at(3);
  std::string host = card.at(1);
  if (host.empty()) host = options_.index == 0 ? std::string(loopback_address) : store.address();
  Attempt attempt = try_connect({host, std::stoi(card.at(2))});
  if (!attempt.socket) return false;

  channel_ = std::make_unique<Channel>(std::move(attempt.socket));
  channel_->send({"hello", token_, std::to_string(options_.index), std::to_string(options_.size), options_.name});
  while (!channel_->closed() && !patience.exhausted()) {
    pollfd watched = channel_->interest();
    poll(&watched, 1, retry_milliseconds);
    channel_->advance();
    if (channel_->receive() == Fields{"welcome"}) return true;
  }
  return false;
}

std::optional<Failure> Lifeline::take_messages() {
  channel_->advance();
  while (std::optional<Fields> message = channel_->receive()) {
    const std::string kind = message->at(0);
    if (kind == "fail") return unpack_failure(message->at(1));
    if (kind == "announce") announcement_ = message->at(1);
    if (kind == "end") ended_ = true;
    if (kind == "gathered") {
      message->erase(message->begin());
      gathered_ = std::move(message);
    }
  }
  if (channel_->closed() && !ended_) return Failure{exit_failed, 0, true, describe_death(coordinator_name_, {})};
  return std::nullopt;
}

void Lifeline::watch() {
  AwakeClock clock;
  double heard_at = 0;
  double next_beat_at = 0;
  std::size_t bytes_heard = 0;
  std::unique_lock lock(mutex_);
  while (!ended_) {
    std::optional<Failure> failure = take_messages();
    const double now = clock.now();
    if (std::exchange(bytes_heard, channel_->bytes_read()) != channel_->bytes_read()) heard_at = now;
    if (!failure && now - heard_at > timing_.limit_seconds()) {
      failure = Failure{exit_failed, 0, true, describe_silence(coordinator_name_, {}, timing_)};
    }
    if (failure) {
      // The lock stays held, so that no other thread acts on the failure before the handler has ended the process.
      if (options_.on_failure) options_.on_failure(*failure);
      failure_ = failure;
    }
    changed_.notify_all();
    if (failure || ended_) return;
    if (now >= next_beat_at) {
      next_beat_at = now + (timing_.beat_seconds() / 2);
      channel_->send(beat(pulse_));
    }
    std::array<pollfd, 2> watched{channel_->interest(), pollfd{wake_.get(), POLLIN, 0}};
    lock.unlock();
    poll(watched.data(), watched.size(), timing_.beat_milliseconds());
    eventfd_t ignored = 0;
    eventfd_read(wake_.get(), &ignored);
    lock.lock();
  }
}

void Lifeline::send(const Fields& message) {
  const std::scoped_lock lock(mutex_);
  channel_->send(message);
  if (!channel_->flushed()) eventfd_write(wake_.get(), 1);
}

void Lifeline::await(const std::function<bool()>& done) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return done() || failure_; });
  if (failure_ && !done()) throw JobFailed(*failure_);
}

Fields Lifeline::gather(std::string_view text) {
  send({"gather", std::string(text)});
  await([this] { return gathered_.has_value(); });
  const std::scoped_lock lock(mutex_);
  return std::exchange(gathered_, std::nullopt).value_or(Fields{});
}

void Lifeline::announce(const std::string& text) { send({"announce", text}); }

std::string Lifeline::announcement() {
  const std::scoped_lock lock(mutex_);
  return announcement_;
}

void Lifeline::report(const Failure& failure) { send({"fail", pack(failure)}); }

std::optional<Failure> Lifeline::await_failure(double seconds) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, std::chrono::duration<double>(seconds), [this] { return failure_ || ended_; });
  return failure_;
}

void Lifeline::leave() {
  send({"leave"});
  await([this] { return ended_; });
}

}  // namespace zt
