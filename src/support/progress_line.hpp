#pragma once

#include <cstdint>
#include <string>

#include "support/clock.hpp"

namespace zt {

/// Says how far long work on a file has got: as a bar on a terminal, and otherwise in a line now and then.
class ProgressLine {
 public:
  /// `first_bytes` were done beforehand.
  ProgressLine(std::string verb, std::string name, std::int64_t total_bytes, std::int64_t first_bytes = 0);
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  void update(std::int64_t done_bytes);

 private:
  std::string verb_;
  std::string name_;
  std::int64_t total_bytes_;
  std::int64_t first_bytes_;
  Clock::time_point start_ = Clock::now();
  double next_seconds_ = 1;
  bool drawn_ = false;
};

}  // namespace zt
