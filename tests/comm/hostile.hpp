#pragma once

// An in-process communicator that takes every liberty that Communicator's contract allows, to find races on a CPU.

#include <cstdint>
#include <functional>
#include <vector>

#include "comm/communicator.hpp"

namespace zt {

/// Runs `body` on a thread for each rank; `teams[r]` are rank r's teams.
///
/// A rank's transfers run one at a time and sends block. Each reads its inputs, and later writes its outputs, at
/// moments between its start and its `wait` that depend on `seed` alone, so a seed replays a failure. Whatever holds
/// nothing by the contract is filled with NaN. Sums have the same bits as the real CPU communicator's.
///
/// The first exception of any rank ends all ranks and is thrown again here. A deadlock, transfers that do not
/// match, and a transfer that is never awaited are RunErrors that name the seed.
void run_hostile(const std::vector<Teams>& teams, std::uint64_t seed,
                 const std::function<void(int rank, Communicator&)>& body);

}  // namespace zt
