#pragma once

// How a job's launchers meet, and agree to start or not to.

#include <functional>
#include <memory>
#include <optional>

#include "comm/rendezvous/lifeline.hpp"
#include "launcher/process/launch.hpp"

namespace zt {

struct Node {
  int rank = 0;
  std::optional<Store> store;          ///< None for a single rank.
  std::unique_ptr<Lifeline> lifeline;  ///< None for a single node.
};

/// Runs `check` while the nodes meet, and returns once it has passed on all of them and they are alike. If it throws on
/// one of several nodes, the others end with that cause. That node prints it at once, and throws a JobFailed without
/// words.
Node meet_nodes(const Launch& launch, const std::function<void()>& check);

}  // namespace zt
