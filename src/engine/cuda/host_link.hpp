#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "engine/device.hpp"
#include "kernels/cuda/cuda_kernels.hpp"

struct CUevent_st;

namespace zt {

/// Carries a GPU's moves on streams of their own, and never makes the host wait. One that adds or converts passes
/// through the device in pieces, where a kernel does that.
class HostLink {
 public:
  /// `room` is on the device, and gives its memory at the first such move.
  HostLink(CUstream_st* compute, std::int64_t room_bytes, std::function<std::shared_ptr<std::byte>()> room);

  MoveId start(const Move& move);
  void wait(MoveId move);

 private:
  using Event = std::shared_ptr<CUevent_st>;
  /// The first carries what goes to the device. The others take turns with the rest, so that both directions are busy
  /// while a sum is fetched and sent back.
  static constexpr std::size_t lanes = 3;

  void convert(const Move& piece, std::size_t lane);

  CUstream_st* compute_;
  std::int64_t lane_bytes_;
  std::function<std::shared_ptr<std::byte>()> make_room_;
  std::shared_ptr<std::byte> room_;
  std::array<std::shared_ptr<CUstream_st>, lanes> streams_;
  std::map<MoveId, std::vector<Event>> under_way_;
};

}  // namespace zt
