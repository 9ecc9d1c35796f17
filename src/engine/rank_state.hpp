#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "checkpoint/manifest.hpp"
#include "checkpoint/tensor_source.hpp"
#include "engine/device.hpp"
#include "plan/plan.hpp"

namespace zt {

/// The state of a run of elements of one parameter. What does not exist has no data.
struct StateSlice {
  ParamId parameter;
  Range elements;  ///< Within the parameter.
  Elements weights, master, gradient;
  std::vector<Elements> optimizer;  ///< As Plan::optimizer_state names them.

  [[nodiscard]] Elements most_exact_weights() const { return master.data != nullptr ? master : weights; }
};

/// What a rank writes into a checkpoint, and where on the device each piece is.
struct SavedPieces {
  std::vector<Piece> pieces;
  std::vector<Elements> memory;
};

/// One rank's device memory, laid out as its stage's plan says. It allocates all of it at once, and nothing later.
class RankState {
 public:
  RankState(const Plan& plan, const Parameters& parameters, int rank, Device& device);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const StagePlan& stage() const { return stage_; }
  [[nodiscard]] Elements buffer(BufferId id) const { return buffers_[id]; }
  [[nodiscard]] Elements view(BucketId bucket, const BucketView& view) const;

  /// What this rank updates of a bucket, without the padding.
  [[nodiscard]] const std::vector<StateSlice>& owned(BucketId bucket) const { return owned_[bucket]; }
  /// The slices that this rank answers for in the norm and in checkpoints: over all ranks, each element once.
  [[nodiscard]] const std::vector<StateSlice>& counted() const { return counted_; }
  [[nodiscard]] SavedPieces pieces_of(std::span<const StateSlice> slices) const;
  [[nodiscard]] SavedPieces saved_pieces() const { return pieces_of(counted_); }

  /// Fills what this rank owns from `source`, which may be null. What that lacks starts from its initializer, or for
  /// the optimizer from zero, as all of its state does unless `with_moments`. StagePlan::share must follow.
  void load(const TensorSource* source, bool with_moments, std::uint64_t seed);

 private:
  [[nodiscard]] int slab_of(ParamId parameter) const;
  [[nodiscard]] Window window_of(ParamId parameter, const NamedTensor& tensor) const;
  [[nodiscard]] std::vector<StateSlice> slices(BucketId bucket, Range of_group) const;

  const Plan& plan_;
  const StagePlan& stage_;
  const Parameters& parameters_;
  int rank_;
  Device& device_;
  std::vector<std::shared_ptr<std::byte>> allocations_;
  Table<BufferId, Elements> buffers_;
  Table<BucketId, std::vector<StateSlice>> owned_;
  std::vector<StateSlice> counted_;
};

}  // namespace zt
