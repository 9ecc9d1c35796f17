#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <utility>

namespace zt {

/// Seconds during which this process ran. A suspended job, read after it continues, has not aged.
class AwakeClock {
 public:
  /// Read it at least once a second.
  double now() {
    const auto time = std::chrono::steady_clock::now();
    seconds_ += std::min(std::chrono::duration<double>(time - last_).count(), 1.0);
    last_ = time;
    return seconds_;
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  double seconds_ = 0;
};

/// How long to wait for others to arrive.
class Patience {
 public:
  Patience(double timeout_seconds, std::function<bool()> stop_requested)
      : limit_seconds_(std::max(timeout_seconds, least_seconds)), stop_requested_(std::move(stop_requested)) {}

  /// A stop request shortens the wait, but still lets peers that are just starting hear of it.
  bool exhausted() {
    const double now = clock_.now();
    if (stopping()) limit_seconds_ = std::min(limit_seconds_, now + least_seconds);
    return now > limit_seconds_;
  }
  [[nodiscard]] bool stopping() const { return stop_requested_ && stop_requested_(); }
  [[nodiscard]] double limit_seconds() const { return limit_seconds_; }

 private:
  /// Processes take seconds to load, however short the timeout is.
  static constexpr double least_seconds = 10;

  AwakeClock clock_;
  double limit_seconds_;
  std::function<bool()> stop_requested_;
};

}  // namespace zt
