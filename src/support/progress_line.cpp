#include "support/progress_line.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "support/log.hpp"
#include "support/printable.hpp"
#include "support/text.hpp"

namespace zt {

ProgressLine::ProgressLine(std::string verb, std::string name, std::int64_t total_bytes, std::int64_t first_bytes)
    : verb_(std::move(verb)), name_(std::move(name)), total_bytes_(total_bytes), first_bytes_(first_bytes) {}

ProgressLine::~ProgressLine() {
  if (drawn_) std::fputs("\r\x1b[K", stderr);
}

void ProgressLine::update(std::int64_t done_bytes) {
  constexpr int bar_width = 10;
  const double seconds = seconds_since(start_);
  if (seconds < next_seconds_ || done_bytes <= first_bytes_ || done_bytes > total_bytes_) return;
  drawn_ = stderr_is_terminal();
  next_seconds_ = seconds + (drawn_ ? 0.2 : 10);
  const double share = static_cast<double>(done_bytes) / static_cast<double>(total_bytes_);
  const double left =
      seconds * static_cast<double>(total_bytes_ - done_bytes) / static_cast<double>(done_bytes - first_bytes_);
  const std::string bar =
      fmt::format("[{:<{}}] ", std::string(static_cast<std::size_t>(share * bar_width), '#'), bar_width);
  const std::string line =
      fmt::format("{} {:.24}: {}{:.0f}% of {}, {} left", verb_, printable(name_), drawn_ ? bar : "", 100 * share,
                  format_bytes(total_bytes_), format_duration(left));
  if (drawn_) {
    std::fprintf(stderr, "\r%s\x1b[K", line.c_str());
  } else {
    log_info(line);
  }
}

}  // namespace zt
