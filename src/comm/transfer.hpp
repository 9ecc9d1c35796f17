#pragma once

// What the communicators on the host have in common: a call to Communicator, kept for later.

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "comm/communicator.hpp"
#include "support/error.hpp"

namespace zt {

struct Transfer {
  enum class Kind : std::uint8_t { all_reduce, reduce_scatter, all_gather, exchange };

  Kind kind = Kind::exchange;
  Team team = Team::world;
  int member = 0;  ///< This rank's index in the team.
  Elements whole;
  Elements part;
  std::span<const std::int64_t> bounds;
  std::vector<Parcel> sends;
  std::vector<Parcel> receives;

  [[nodiscard]] Range range_of(int index) const { return Range{bounds[index], bounds[index + 1]}.shifted(-bounds[0]); }
  [[nodiscard]] Elements part_of(int index) const { return whole.slice(range_of(index)); }
};

inline std::span<std::byte> bytes_of(Elements elements) {
  return {static_cast<std::byte*>(elements.data), static_cast<std::size_t>(elements.bytes())};
}

/// Checks each call, and hands it to `start`.
class QueueingCommunicator : public Communicator {
 public:
  QueueingCommunicator(int rank, Teams teams) : rank_(rank), teams_(std::move(teams)) {}

  Ticket all_reduce(Team team, Elements whole) final {
    return check_and_start({.kind = Transfer::Kind::all_reduce, .team = team, .whole = whole});
  }
  Ticket reduce_scatter(Team team, Elements whole, Elements part, std::span<const std::int64_t> bounds) final {
    return check_and_start(
        {.kind = Transfer::Kind::reduce_scatter, .team = team, .whole = whole, .part = part, .bounds = bounds});
  }
  Ticket all_gather(Team team, Elements part, Elements whole, std::span<const std::int64_t> bounds) final {
    return check_and_start(
        {.kind = Transfer::Kind::all_gather, .team = team, .whole = whole, .part = part, .bounds = bounds});
  }
  Ticket exchange(Team team, std::span<const Parcel> sends, std::span<const Parcel> receives) final {
    return check_and_start(
        {.team = team, .sends = {sends.begin(), sends.end()}, .receives = {receives.begin(), receives.end()}});
  }

 protected:
  virtual Ticket start(Transfer transfer) = 0;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const std::vector<int>& members(Team team) const { return teams_.at(static_cast<std::size_t>(team)); }

 private:
  Ticket check_and_start(Transfer transfer) {
    const std::vector<int>& team = members(transfer.team);
    transfer.member = static_cast<int>(std::ranges::find(team, rank_) - team.begin());
    expect(transfer.member < std::ssize(team), "a rank communicates only in its own teams");
    if (transfer.kind == Transfer::Kind::reduce_scatter || transfer.kind == Transfer::Kind::all_gather) {
      expect(transfer.bounds.size() == team.size() + 1 && std::ranges::is_sorted(transfer.bounds) &&
                 transfer.bounds.back() - transfer.bounds.front() <= transfer.whole.count,
             "bounds give each member a part of the buffer");
      expect(transfer.part.bytes() == transfer.part_of(transfer.member).bytes(), "a member's own part fits its place");
    }
    return start(std::move(transfer));
  }

  int rank_;
  Teams teams_;
};

}  // namespace zt
