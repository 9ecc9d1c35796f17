#pragma once

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "plan/verify/rules.hpp"
#include "support/error.hpp"

namespace zt::verifier {

/// Tracks which buffers are alive, where they lie in the arena, and which ranges transfers have in flight.
class MemoryRules {
 public:
  MemoryRules(const StagePlan& stage, const Site& site)
      : stage_(stage),
        site_(site),
        alive_(stage.buffers.size()),
        claims_(stage.buffers.size()),
        transfers_(site.program->transfers) {}

  void read(BufferId buffer, Range range) { touch(buffer, range, false); }
  void write(BufferId buffer, Range range) { touch(buffer, range, true); }

  void start(TransferId id) {
    site_.require(id && id.value < std::ssize(transfers_) && transfers_[id].state == State::unused, Rule::buffers,
                  "its transfer's number is out of range, or was used before");
    transfers_[id].state = State::in_flight;
  }

  /// Accesses a range on behalf of a transfer, which keeps it until it is awaited.
  void claim(TransferId transfer, BufferId buffer, Range range, bool writes) {
    touch(buffer, range, writes);
    Claims& claims = claims_[buffer];
    claims.longest = std::max(claims.longest, range.size());
    transfers_[transfer].claims.emplace_back(buffer,
                                             claims.by_begin.emplace(range.begin, Claim{range, writes, transfer}));
  }

  void await(TransferId id) {
    site_.require(id && id.value < std::ssize(transfers_) && transfers_[id].state == State::in_flight, Rule::buffers,
                  "that transfer is not in flight");
    transfers_[id].state = State::done;
    for (const auto& [buffer, claim] : transfers_[id].claims) claims_[buffer].by_begin.erase(claim);
    transfers_[id].claims.clear();
  }

  void release(BufferId id) {
    site_.require(id && alive_[id] != 0, Rule::buffers, "the buffer is not a live transient one");
    site_.require(claims_[id].by_begin.empty(), Rule::buffers, "a transfer on the buffer is in flight");
    alive_[id] = 0;
    if (!bytes_of(id).empty()) arena_of(id).erase(bytes_of(id).begin);
  }

  void finish() const {
    const auto in_flight = [](const Transfer& transfer) { return transfer.state == State::in_flight; };
    site_.require(std::ranges::none_of(transfers_, in_flight), Rule::buffers, "a transfer is never awaited");
    site_.require(std::ranges::count(alive_, 1) == 0, Rule::buffers, "a buffer is never released");
  }

 private:
  enum class State : std::uint8_t { unused, in_flight, done };
  struct Claim {
    Range range;
    bool writes = false;
    TransferId transfer;
  };
  using ClaimsByBegin = std::multimap<std::int64_t, Claim>;
  /// Ordered, because with small buckets a hundred thousand transfers are in flight on one flat buffer.
  struct Claims {
    ClaimsByBegin by_begin;
    std::int64_t longest = 0;  ///< No claim that begins further than this before a range reaches it.
  };
  struct Transfer {
    State state = State::unused;
    std::vector<std::pair<BufferId, ClaimsByBegin::iterator>> claims;
  };

  [[nodiscard]] Range bytes_of(BufferId id) const {
    const Buffer& buffer = stage_.buffers[id];
    return Range{0, buffer.elements * size_of(buffer.dtype)}.shifted(buffer.arena_offset_bytes);
  }

  std::map<std::int64_t, BufferId>& arena_of(BufferId id) { return arenas_[stage_.buffers[id].tier]; }

  void touch(BufferId id, Range range, bool writes) {
    site_.require(id && id.value < std::ssize(stage_.buffers), Rule::buffers, "it lacks a buffer that it needs");
    const Buffer& buffer = stage_.buffers[id];
    site_.require(buffer.lifetime == Lifetime::sharded || (range.begin >= 0 && range.end <= buffer.elements),
                  Rule::buffers, "it reaches past the end of a buffer");
    if (buffer.lifetime == Lifetime::transient && alive_[id] == 0) {
      if (!writes) site_.fail(Rule::buffers, fmt::format("buffer {} is unwritten or already released", id.value));
      bring_to_life(id);
    }
    const ClaimsByBegin& claims = claims_[id].by_begin;
    for (auto near = claims.lower_bound(range.begin - claims_[id].longest);
         near != claims.end() && near->first < range.end; ++near) {
      const Claim& claim = near->second;
      if ((writes || claim.writes) && !overlap(claim.range, range).empty()) {
        site_.fail(Rule::buffers, fmt::format("transfer {} on buffer {} is in flight", claim.transfer.value, id.value));
      }
    }
  }

  void bring_to_life(BufferId id) {
    const Range bytes = bytes_of(id);
    const Tier tier = stage_.buffers[id].tier;
    site_.require(tier != Tier::disk && bytes.begin >= 0 && bytes.end <= stage_.arena_bytes[tier] &&
                      bytes.begin % alignment_bytes == 0,
                  Rule::buffers, "a buffer lies outside the arena, or is not aligned");
    alive_[id] = 1;
    if (bytes.empty()) return;
    std::map<std::int64_t, BufferId>& arena = arena_of(id);
    const auto after = arena.lower_bound(bytes.end);
    if (after != arena.begin() && bytes_of(std::prev(after)->second).end > bytes.begin) {
      site_.fail(Rule::buffers, fmt::format("buffer {} reuses the memory of live buffer {}", id.value,
                                            std::prev(after)->second.value));
    }
    arena.emplace(bytes.begin, id);
  }

  const StagePlan& stage_;
  const Site& site_;
  Table<BufferId, std::uint8_t> alive_;
  Table<BufferId, Claims> claims_;
  Table<TransferId, Transfer> transfers_;
  PerValue<Tier, std::map<std::int64_t, BufferId>, 2> arenas_;  ///< The live buffers, by first byte.
};

}  // namespace zt::verifier
