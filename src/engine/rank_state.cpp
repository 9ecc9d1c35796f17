#include "engine/rank_state.hpp"

#include <algorithm>

#include "graph/model.hpp"

namespace zt {
namespace {

/// Calls visit(tensor, range within the tensor, range within the segment) for each named tensor that a segment
/// touches, in runs of at most `longest` elements.
template <class Visit>
void for_each_named_run(const Parameter& parameter, const Segment& segment, std::int64_t longest, const Visit& visit) {
  for (const NamedTensor& tensor : parameter.parts) {
    const Range shared = overlap(tensor.elements, segment.elements);
    for (std::int64_t begin = shared.begin; begin < shared.end; begin += longest) {
      const Range run{begin, std::min(begin + longest, shared.end)};
      visit(tensor, run.shifted(-tensor.elements.begin), run.shifted(-segment.elements.begin));
    }
  }
}

/// Carries values from the host to the device, a small run at a time.
class Staging {
 public:
  static constexpr std::int64_t run_elements = std::int64_t{1} << 18U;

  explicit Staging(Device& device) : device_(device), values_(run_elements), converted_(run_elements) {}

  std::span<float> values(std::int64_t count) { return std::span(values_).first(count); }
  void read(const TensorSource& source, const std::string& name, StateKind kind, Range elements) {
    source.read(name, kind, elements, {values_.data(), DType::f32, elements.size()});
  }
  void upload(Elements into) {
    convert_on_host(values_.data(), DType::f32, {converted_.data(), into.dtype, into.count});
    device_.upload(std::as_bytes(std::span(converted_)).first(into.bytes()), into.data);
  }

 private:
  Device& device_;
  std::vector<float> values_;
  std::vector<float> converted_;
};

}  // namespace

RankState::RankState(const Plan& plan, const Parameters& parameters, int rank, Device& device)
    : stage_(plan.stages.at(plan.mesh.stage_of(rank))),
      parameters_(parameters),
      replica_(plan.mesh.replica_of(rank)),
      device_(device) {
  const auto allocate = [&](std::int64_t bytes) {
    // Never of size 0, so that no data always means that there is no such state.
    return allocations_.emplace_back(device.allocate(std::max<std::int64_t>(bytes, 1))).get();
  };
  std::byte* const arena = allocate(stage_.arena_bytes);
  for (const Buffer& buffer : stage_.buffers) {
    Elements memory{nullptr, buffer.dtype, buffer.elements_on(replica_)};
    memory.data = buffer.lifetime == Lifetime::transient ? arena + buffer.arena_offset_bytes : allocate(memory.bytes());
    buffers_.add(memory);
  }
  const Layout& layout = stage_.layout;
  for (const BucketId id : layout.buckets.ids()) {
    const Bucket& bucket = layout.buckets[id];
    shards_.add(shard_of(stage_, id, replica_));
    owned_.add(segments(id, layout.owned(id, replica_)));
    if (layout.groups[bucket.group].shared && plan.mesh.stage_of(rank) != 0) continue;
    const std::vector<Segment> part = segments(id, bucket.part(replica_));
    counted_.insert(counted_.end(), part.begin(), part.end());
  }
}

Elements RankState::slice(const Slice& slice) const {
  return slice.buffer ? buffers_[slice.buffer].slice(slice.elements) : Elements{};
}

std::vector<Segment> RankState::segments(BucketId bucket, Range of_group) const {
  const Layout& layout = stage_.layout;
  const Shard& shard = shards_[bucket];
  std::vector<Segment> found;
  for (const Placement& placement : layout.groups[layout.buckets[bucket].group].placements) {
    const Range shared = overlap(placement.elements, of_group);
    if (shared.empty()) continue;
    const auto cut = [&](const Slice& state) {
      return state.buffer ? slice(state).slice(shared.shifted(-layout.owned(bucket, replica_).begin)) : Elements{};
    };
    found.push_back({placement.parameter, shared.shifted(-placement.elements.begin), cut(shard.weights),
                     cut(shard.master), cut(shard.gradient), cut(shard.first_moment), cut(shard.second_moment)});
  }
  return found;
}

SavedPieces RankState::saved_pieces() const {
  SavedPieces saved;
  for (const Segment& segment : counted_) {
    const auto add = [&](const NamedTensor& tensor, Range of_tensor, Range of_segment) {
      for (const auto& [kind, memory] : {std::pair(StateKind::weights, segment.most_exact_weights()),
                                         std::pair(StateKind::first_moment, segment.first_moment),
                                         std::pair(StateKind::second_moment, segment.second_moment)}) {
        if (memory.data == nullptr) continue;
        saved.pieces.push_back({tensor.name, kind, of_tensor, memory.dtype});
        saved.memory.push_back(memory.slice(of_segment));
      }
    };
    for_each_named_run(parameters_[segment.parameter], segment, segment.elements.size(), add);
  }
  return saved;
}

void RankState::load(const TensorSource* source, bool with_moments, std::uint64_t seed) {
  Staging staging(device_);
  const auto holds = [&](const NamedTensor& tensor, StateKind kind) {
    return source != nullptr && (with_moments || kind == StateKind::weights) && source->holds(tensor.name, kind);
  };
  for (const std::vector<Segment>& of_bucket : owned_) {
    for (const Segment& segment : of_bucket) {
      const auto fill = [&](const NamedTensor& tensor, Range of_tensor, Range of_segment) {
        if (holds(tensor, StateKind::weights)) {
          staging.read(*source, tensor.name, StateKind::weights, of_tensor);
        } else {
          initial_values(tensor, seed, of_tensor, staging.values(of_tensor.size()));
        }
        staging.upload(segment.weights.slice(of_segment));
        if (segment.master.data != nullptr && segment.master.data != segment.weights.data) {
          staging.upload(segment.master.slice(of_segment));
        }
        for (const auto& [kind, moment] : {std::pair(StateKind::first_moment, segment.first_moment),
                                           std::pair(StateKind::second_moment, segment.second_moment)}) {
          if (moment.data == nullptr) continue;
          if (holds(tensor, kind)) {
            staging.read(*source, tensor.name, kind, of_tensor);
            staging.upload(moment.slice(of_segment));
          } else {
            device_.kernels().zero(moment.slice(of_segment));
          }
        }
      };
      for_each_named_run(parameters_[segment.parameter], segment, Staging::run_elements, fill);
    }
  }
}

void RankState::share_weights(Communicator& communicator) const {
  const Layout& layout = stage_.layout;
  if (layout.zero_stage == 0 || layout.zero_stage == 3) return;
  for (const BucketId bucket : layout.buckets.ids()) {
    communicator.wait(start_gather(*this, communicator, bucket, buffers_[shards_[bucket].weights.buffer]));
  }
}

Ticket start_gather(const RankState& state, Communicator& communicator, BucketId bucket, Elements group) {
  const Bucket& parts = state.stage().layout.buckets[bucket];
  return communicator.all_gather(Team::replicas, state.slice(state.shard(bucket).weights), group.slice(parts.whole()),
                                 parts.bounds);
}

}  // namespace zt
