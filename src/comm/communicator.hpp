#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "support/dtype.hpp"

namespace zt {

/// Numbers the sets of ranks that a rank communicates in; a plan may add more. All ranks create and exercise theirs in
/// this order.
enum class Team : std::uint8_t { world, pipeline };

/// For each Team, the world ranks of its members, ascending. Empty where this rank is in no such team.
using Teams = std::vector<std::vector<int>>;

/// Memory to send to, or receive from, a member of a team. `peer` is its index in the team.
struct Parcel {
  Elements data;
  int peer = 0;
};

/// Identifies a started transfer.
using Ticket = std::int64_t;

/// Moves one rank's memory, which is on the rank's device. One thread uses it.
///
/// Every call but `wait` only starts a transfer, behind the device work issued so far. Until its `wait` has
/// returned, what a transfer reads must not be written, what it writes must not be touched, and the spans passed
/// as `bounds` must stay valid. A rank's transfers may run one at a time, in the order started, and a send may
/// block until it is received. Member m's part of `whole` is [bounds[m], bounds[m + 1]) - bounds[0], and may be
/// empty. On a CPU, sums are taken in the members' order, in fp32 at least. A lost peer is a RunError.
class Communicator {
 public:
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  /// Leaves the same sum in `whole` on every member.
  virtual Ticket all_reduce(Team team, Elements whole) = 0;
  /// Leaves the sum of this member's part in `part`. Either that is its own part of `whole`, whose other parts then
  /// hold nothing, or all parts are equal and it lies outside `whole`, which stays as it is.
  virtual Ticket reduce_scatter(Team team, Elements whole, Elements part, std::span<const std::int64_t> bounds) = 0;
  /// Fills `whole` from each member's `part`, which either is its own part of `whole` or lies outside it.
  virtual Ticket all_gather(Team team, Elements part, Elements whole, std::span<const std::int64_t> bounds) = 0;
  /// Sends and receives together, so that two ranks can swap. Between two ranks, parcels match in order. A rank may be
  /// its own peer.
  virtual Ticket exchange(Team team, std::span<const Parcel> sends, std::span<const Parcel> receives) = 0;
  /// Makes the device's later work follow the transfer. On a GPU this does not block the host.
  virtual void wait(Ticket ticket) = 0;
};

}  // namespace zt
