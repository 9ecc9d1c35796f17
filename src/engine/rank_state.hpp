#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "checkpoint/manifest.hpp"
#include "checkpoint/tensor_source.hpp"
#include "comm/communicator.hpp"
#include "engine/device.hpp"
#include "plan/plan.hpp"

namespace zt {

/// The state of a run of elements of one parameter. What does not exist has no data.
struct Segment {
  ParamId parameter;
  Range elements;  ///< Within the parameter.
  Elements weights, master, gradient, first_moment, second_moment;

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

  [[nodiscard]] const StagePlan& stage() const { return stage_; }
  [[nodiscard]] int replica() const { return replica_; }
  [[nodiscard]] Elements buffer(BufferId id) const { return buffers_[id]; }
  [[nodiscard]] Elements slice(const Slice& slice) const;
  [[nodiscard]] const Shard& shard(BucketId bucket) const { return shards_[bucket]; }

  /// What this rank updates of a bucket, without the padding.
  [[nodiscard]] const std::vector<Segment>& owned(BucketId bucket) const { return owned_[bucket]; }
  /// The segments that this rank answers for in the norm and in checkpoints: over all ranks, each element once.
  [[nodiscard]] const std::vector<Segment>& counted() const { return counted_; }
  [[nodiscard]] SavedPieces saved_pieces() const;

  /// Fills what this rank owns from `source`, which may be null. What that lacks starts from its initializer, or for
  /// a moment from zero, as all moments do unless `with_moments`.
  void load(const TensorSource* source, bool with_moments, std::uint64_t seed);
  /// After `load`, has the replicas fill in each other's parts of the weights that they keep whole.
  void share_weights(Communicator& communicator) const;

 private:
  [[nodiscard]] std::vector<Segment> segments(BucketId bucket, Range of_group) const;

  const StagePlan& stage_;
  const Parameters& parameters_;
  int replica_;
  Device& device_;
  std::vector<std::shared_ptr<std::byte>> allocations_;
  Table<BufferId, Elements> buffers_;
  Table<BucketId, Shard> shards_;
  Table<BucketId, std::vector<Segment>> owned_;
  std::vector<Segment> counted_;
};

/// Starts to gather a bucket's weights into `group`, a buffer that holds the bucket's whole group.
Ticket start_gather(const RankState& state, Communicator& communicator, BucketId bucket, Elements group);

}  // namespace zt
