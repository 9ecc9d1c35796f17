#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <memory>
#include <string>

#include "comm/communicator.hpp"
#include "comm/rendezvous/pulse.hpp"

namespace c10d {
class Store;
}

namespace zt {

struct NcclOptions {
  int rank = 0;    ///< In the world.
  int device = 0;  ///< The GPU's index: LOCAL_RANK.
  std::chrono::milliseconds timeout{0};
  Pulse& pulse;  ///< Hears what the GPU waits for.
};

/// Connects this rank's teams through NCCL and exercises each, in order; all ranks call it together. The calling
/// thread's current stream (see make_cuda_device) is the one that transfers follow. If a transfer outlasts the
/// timeout, c10d ends the process, so that nothing is ever computed from half a transfer.
std::unique_ptr<Communicator> make_nccl_communicator(const c10::intrusive_ptr<c10d::Store>& store, const Teams& teams,
                                                     const NcclOptions& options);

/// "2.29.3"; empty in a binary built without CUDA.
std::string nccl_version();

}  // namespace zt
