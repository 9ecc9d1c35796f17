#pragma once

// Which NCCL calls make up each of the Communicator's transfers. It needs no GPU, so tests play the calls on the host.

#include <cstdint>
#include <span>
#include <vector>

#include "comm/communicator.hpp"

namespace zt {

struct NcclCall {
  /// NCCL's operations, and a copy on the device.
  enum class Kind : std::uint8_t { copy, all_reduce, reduce_scatter, all_gather, reduce, broadcast, send, receive };

  Kind kind = Kind::copy;
  Elements from;  ///< NCCL's sendbuff.
  Elements into;  ///< NCCL's recvbuff.
  int peer = 0;   ///< The root or the peer.
};

/// Copies come first. The other calls form one NCCL group, and so make progress together.
using NcclCalls = std::vector<NcclCall>;

NcclCalls all_reduce_calls(Elements whole);
/// `member` is the caller's index in the team.
NcclCalls reduce_scatter_calls(int member, Elements whole, Elements part, std::span<const std::int64_t> bounds);
NcclCalls all_gather_calls(int member, Elements part, Elements whole, std::span<const std::int64_t> bounds);
NcclCalls exchange_calls(std::span<const Parcel> sends, std::span<const Parcel> receives);

}  // namespace zt
