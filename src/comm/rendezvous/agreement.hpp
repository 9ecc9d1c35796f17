#pragma once

// The one comparison of what a job's launchers, or its ranks, must agree on.

#include <functional>
#include <string>
#include <string_view>

#include "comm/rendezvous/channel.hpp"

namespace zt {

struct Members {
  std::string noun;  ///< "rank" or "node".
  int index = 0;
  std::function<Fields(std::string_view)> gather;
};

/// Throws, on every member, an InputError that names the first fact, and its line, in which one differs from member 0.
void require_agreement(const Facts& facts, const Members& members);

}  // namespace zt
