#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "checkpoint/manifest.hpp"
#include "checkpoint/tensor_source.hpp"
#include "engine/device.hpp"
#include "engine/spill_file.hpp"
#include "plan/plan.hpp"

namespace zt {

/// Elements in any tier. On the disk they have no address, but an offset in the rank's file.
struct Located {
  Elements elements;
  Tier tier = Tier::device;
  std::int64_t offset_bytes = 0;

  explicit operator bool() const { return elements.data != nullptr || tier == Tier::disk; }
  /// What does not exist stays so.
  [[nodiscard]] Located slice(Range range) const {
    if (elements.data != nullptr) return {elements.slice(range), tier};
    return {{nullptr, elements.dtype, range.size()}, tier, offset_bytes + (range.begin * size_of(elements.dtype))};
  }
};

/// The state of a run of elements of one named tensor. What does not exist is false.
struct StateSlice {
  const Parameter* parameter = nullptr;
  const NamedTensor* tensor = nullptr;
  Window window;
  Range places;  ///< Within the window.
  Located weights, master, gradient;
  std::array<Located, moment_kinds.size()> moments;

  /// The weights of a range of its own places, counted from 0.
  [[nodiscard]] Located weights_of(Range range) const;
};

/// What a rank writes into a checkpoint, and where each piece is.
struct SavedPieces {
  std::vector<Piece> pieces;
  std::vector<Located> memory;
};

/// One rank's memory, laid out as its stage's plan says. It allocates all of it at once, and nothing later.
class RankState {
 public:
  /// What the plan keeps on disk goes to `spill_folder`.
  RankState(const Plan& plan, const Parameters& parameters, int rank, Device& device,
            const fs::path& spill_folder = {});

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const StagePlan& stage() const { return stage_; }
  [[nodiscard]] Elements buffer(BufferId id) const { return buffers_[id].elements; }
  [[nodiscard]] Elements view(BucketId bucket, const BucketView& view) const;
  /// Some of what the rank owns of a bucket, in one of its group's Residents.
  [[nodiscard]] Located own(BucketId bucket, BufferId resident, Range of_group) const;

  /// Copies from or to any tier, behind the device's queued work.
  void read(const Located& from, void* into) const;
  void write(const void* from, const Located& into) const;
  /// Null unless something is on disk.
  [[nodiscard]] const SpillFile* spill_file() const { return spill_file_.get(); }

  /// What this rank updates of a bucket, without the group's padding.
  [[nodiscard]] const std::vector<StateSlice>& owned(BucketId bucket) const { return owned_[bucket]; }
  /// The slices that this rank answers for in the norm and in checkpoints: over all ranks, each element once.
  [[nodiscard]] const std::vector<StateSlice>& counted() const { return counted_; }
  [[nodiscard]] static SavedPieces pieces_of(std::span<const StateSlice> slices);
  [[nodiscard]] SavedPieces saved_pieces() const { return pieces_of(counted_); }

  /// Fills what this rank owns from `source`, which may be null. What that lacks starts from its initializer, or for
  /// the optimizer from zero, as all of its state does unless `with_moments`. StagePlan::share must follow.
  void load(const TensorSource* source, bool with_moments, std::uint64_t seed) const;

 private:
  void add_slices(BucketId bucket, Range of_group, std::vector<StateSlice>& slices) const;

  const Plan& plan_;
  const StagePlan& stage_;
  const Parameters& parameters_;
  int rank_;
  Device& device_;
  std::vector<std::shared_ptr<std::byte>> allocations_;
  std::unique_ptr<SpillFile> spill_file_;
  Table<BufferId, Located> buffers_;
  Table<BucketId, std::vector<StateSlice>> owned_;
  std::vector<StateSlice> counted_;
};

}  // namespace zt
