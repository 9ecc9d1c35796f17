#pragma once

// What all ranks do together before they train.

#include <memory>

#include "checkpoint/checkpoint.hpp"
#include "comm/rendezvous/session.hpp"
#include "engine/device.hpp"
#include "engine/job.hpp"

namespace zt {

/// Throws an InputError, on every rank, unless all of them have the same job, and the same `flags`.
void compare_ranks(const Job& job, Session& session, Facts flags = {});

Peers peers_of(Session& session);

/// What a rank computes on, and talks through.
struct RankDevices {
  std::unique_ptr<Device> device;
  std::unique_ptr<Communicator> communicator;
};

/// Opens the job's device, checks a GPU's kernels, and connects all teams. All ranks call it together.
RankDevices open_rank_devices(const Job& job, Session& session);

}  // namespace zt
