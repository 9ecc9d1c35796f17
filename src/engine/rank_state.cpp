#include "engine/rank_state.hpp"

#include <algorithm>

#include "graph/model.hpp"

namespace zt {
namespace {

/// Calls visit(tensor, range within the rank's window of it, range within the slice) for each named tensor that a slice
/// touches, in runs of at most `longest` elements.
template <class Visit>
void for_each_named_run(const Parameter& parameter, int slab, const StateSlice& slice, std::int64_t longest,
                        const Visit& visit) {
  for (const NamedTensor& tensor : parameter.parts) {
    const Range shared = overlap(tensor.elements, slice.elements);
    for (std::int64_t begin = shared.begin; begin < shared.end; begin += longest) {
      const Range run{begin, std::min(begin + longest, shared.end)};
      visit(tensor, run.shifted((slab * tensor.elements.size()) - tensor.elements.begin),
            run.shifted(-slice.elements.begin));
    }
  }
}

/// Carries values from the host to the device, a small run at a time.
class Staging {
 public:
  static constexpr std::int64_t run_elements = std::int64_t{1} << 18U;

  explicit Staging(Device& device) : device_(device), values_(run_elements), converted_(run_elements) {}

  /// Takes some places of a window from read(indices, values). Those past the tensor's end are zeros.
  void gather(const NamedTensor& tensor, const Window& window, Range places,
              const std::function<void(Range, std::span<float>)>& read) {
    std::fill_n(values_.begin(), places.size(), 0.0F);
    window.gather(overlap(places, {0, window.count_before(tensor.whole_elements())}), values_, read);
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
    : plan_(plan),
      stage_(plan.stages.at(plan.mesh.stage_of(rank))),
      parameters_(parameters),
      rank_(rank),
      device_(device) {
  const auto allocate = [&](std::int64_t bytes) {
    // Never of size 0, so that no data always means that there is no such state.
    return allocations_.emplace_back(device.allocate(std::max<std::int64_t>(bytes, 1))).get();
  };
  std::byte* const arena = allocate(stage_.arena_bytes);
  for (const Buffer& buffer : stage_.buffers) {
    Elements memory{nullptr, buffer.dtype, buffer.elements_on(plan.mesh, rank)};
    memory.data = buffer.lifetime == Lifetime::transient ? arena + buffer.arena_offset_bytes : allocate(memory.bytes());
    buffers_.add(memory);
  }
  const Layout& layout = stage_.layout;
  for (const BucketId id : layout.buckets.ids()) {
    owned_.add(slices(id, layout.owned(id, plan.mesh, rank)));
    const std::vector<StateSlice> part = slices(id, layout.counted(id, plan.mesh, rank));
    counted_.insert(counted_.end(), part.begin(), part.end());
  }
}

Elements RankState::view(BucketId bucket, const BucketView& view) const {
  return buffers_[view.buffer].slice(stage_.range_of(bucket, view, plan_.mesh, rank_));
}

std::vector<StateSlice> RankState::slices(BucketId bucket, Range of_group) const {
  const Group& group = stage_.layout.group_of(bucket);
  const Residents& residents = group.residents;
  const std::int64_t first = stage_.layout.owned(bucket, plan_.mesh, rank_).begin;
  std::vector<StateSlice> found;
  for (const Placement& placement : group.placements) {
    // An element that takes two slots goes with its first.
    const std::int64_t slots = parameters_[placement.parameter].slots;
    const Range shared = overlap(placement.elements, {round_up(of_group.begin, slots), round_up(of_group.end, slots)});
    if (shared.empty()) continue;
    const auto cut = [&](BufferId buffer) {
      return buffer ? view(bucket, stage_.own_part(bucket, buffer)).slice(shared.shifted(-first)) : Elements{};
    };
    // In fp32 the weights are their own master.
    const BufferId master = residents.master || !group.trainable ? residents.master : residents.weights;
    found.push_back({placement.parameter, shared.shifted(-placement.elements.begin), cut(residents.weights),
                     cut(master), cut(residents.gradients)});
    std::ranges::transform(residents.optimizer, std::back_inserter(found.back().optimizer), cut);
    if (slots == 1) continue;
    StateSlice& wide = found.back();
    wide.elements = {wide.elements.begin / slots, wide.elements.end / slots};
    wide.weights = {wide.weights.data, DType::f32, wide.elements.size()};
  }
  return found;
}

int RankState::slab_of(ParamId parameter) const {
  return plan_.mesh.index_in(parameters_[parameter].cut_by - row_axes, rank_);
}

Window RankState::window_of(ParamId parameter, const NamedTensor& tensor) const {
  return tensor.window(plan_.mesh.window_of(parameters_[parameter].cut_by, rank_));
}

SavedPieces RankState::pieces_of(std::span<const StateSlice> slices) const {
  SavedPieces saved;
  for (const StateSlice& slice : slices) {
    const auto add = [&](const NamedTensor& tensor, Range places, Range of_slice) {
      const Window window = window_of(slice.parameter, tensor);
      const Range real = overlap(places, {0, window.count_before(tensor.whole_elements())});
      if (real.empty()) return;
      const auto save = [&](std::string_view kind, Elements memory) {
        saved.pieces.push_back(
            {tensor.name, std::string(kind), real, memory.dtype, !parameters_[slice.parameter].trainable, window});
        saved.memory.push_back(memory.slice(of_slice).slice({0, real.size()}));
      };
      save(weights_kind, slice.most_exact_weights());
      for (std::size_t i = 0; i < slice.optimizer.size(); ++i) save(plan_.optimizer_state[i], slice.optimizer[i]);
    };
    for_each_named_run(parameters_[slice.parameter], slab_of(slice.parameter), slice, slice.elements.size(), add);
  }
  return saved;
}

void RankState::load(const TensorSource* source, bool with_moments, std::uint64_t seed) {
  Staging staging(device_);
  const auto holds = [&](const NamedTensor& tensor, StateKind kind) {
    return source != nullptr && (with_moments || kind == weights_kind) && source->holds(tensor.name, kind);
  };
  for (const std::vector<StateSlice>& of_bucket : owned_) {
    for (const StateSlice& slice : of_bucket) {
      const auto fill = [&](const NamedTensor& tensor, Range places, Range of_slice) {
        const auto fetch = [&](StateKind kind) {
          staging.gather(tensor, window_of(slice.parameter, tensor), places,
                         [&](Range indices, std::span<float> values) {
                           if (!holds(tensor, kind)) return initial_values(tensor, seed, indices, values);
                           source->read(tensor.name, kind, indices, {values.data(), DType::f32, indices.size()});
                         });
        };
        fetch(weights_kind);
        staging.upload(slice.weights.slice(of_slice));
        if (slice.master.data != nullptr && slice.master.data != slice.weights.data) {
          staging.upload(slice.master.slice(of_slice));
        }
        for (std::size_t i = 0; i < slice.optimizer.size(); ++i) {
          const std::string& kind = plan_.optimizer_state[i];
          const Elements moment = slice.optimizer[i];
          if (holds(tensor, kind)) {
            fetch(kind);
            staging.upload(moment.slice(of_slice));
          } else {
            device_.kernels().run(ZeroArgs{moment.slice(of_slice)});
          }
        }
      };
      for_each_named_run(parameters_[slice.parameter], slab_of(slice.parameter), slice, Staging::run_elements, fill);
    }
  }
}

}  // namespace zt
