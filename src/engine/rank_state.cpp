#include "engine/rank_state.hpp"

#include <algorithm>
#include <cstring>

#include "graph/model.hpp"

namespace zt {
namespace {

/// Carries a slice's values from a source to its memory, a small run at a time.
class Loader {
 public:
  static constexpr std::int64_t run_elements = std::int64_t{1} << 18U;

  Loader(const RankState& memory, const TensorSource* source, bool with_moments, std::uint64_t seed)
      : memory_(memory), source_(source), with_moments_(with_moments), seed_(seed) {}

  [[nodiscard]] bool holds(const StateSlice& slice, StateKind kind) const {
    return source_ != nullptr && (with_moments_ || kind == weights_kind) && source_->holds(slice.tensor->name, kind);
  }

  /// Places past the tensor's end are zeros.
  void fetch(const StateSlice& slice, StateKind kind, Range run) {
    values_.assign(run.size(), 0);
    const Range real{0, slice.window.count_before(slice.tensor->whole_elements())};
    slice.window.gather(overlap(run.shifted(slice.places.begin), real), values_,
                        [&](Range indices, std::span<float> values) { read(slice, kind, indices, values); });
  }
  void put(const Located& into) {
    converted_.resize(into.elements.bytes());
    convert_on_host(values_.data(), DType::f32, {converted_.data(), into.elements.dtype, into.elements.count});
    memory_.write(converted_.data(), into);
  }

  /// The scales are those of the whole tensor, whatever the window.
  void quantise(const StateSlice& slice, Range run) {
    const int block = slice.parameter->nf4_block;
    const Range places = run.shifted(slice.places.begin);
    converted_.resize(nf4_bytes(run.size(), block));
    slice.window.for_each_run(places, [&](Range indices, Range part) {
      const Range around{indices.begin / nf4_scale_values * nf4_scale_values,
                         std::min(round_up(indices.end, nf4_scale_values), slice.tensor->whole_elements())};
      values_.resize(around.size());
      read(slice, weights_kind, around, values_);
      encode_nf4(values_, indices.shifted(-around.begin), block,
                 &converted_[nf4_bytes(part.begin - places.begin, block)]);
    });
    memory_.write(converted_.data(), slice.weights_of(run));
  }

 private:
  void read(const StateSlice& slice, StateKind kind, Range indices, std::span<float> values) const {
    if (!holds(slice, kind)) return initial_values(*slice.tensor, seed_, indices, values);
    source_->read(slice.tensor->name, kind, indices, {values.data(), DType::f32, indices.size()});
  }

  const RankState& memory_;
  const TensorSource* source_;
  bool with_moments_;
  std::uint64_t seed_;
  std::vector<float> values_;
  std::vector<std::byte> converted_;
};

}  // namespace

Located StateSlice::weights_of(Range range) const {
  const int block = parameter->nf4_block;
  if (block == 0) return weights.slice(range);
  const std::int64_t word = size_of(weights.elements.dtype);
  return weights.slice({nf4_bytes(range.begin, block) / word, nf4_bytes(range.end, block) / word});
}

RankState::RankState(const Plan& plan, const Parameters& parameters, int rank, Device& device,
                     const fs::path& spill_folder)
    : plan_(plan),
      stage_(plan.stages.at(plan.mesh.stage_of(rank))),
      parameters_(parameters),
      rank_(rank),
      device_(device) {
  const auto allocate = [&](std::int64_t bytes, Tier tier) {
    // Never of size 0, so that no data always means that there is no such state.
    bytes = std::max<std::int64_t>(bytes, 1);
    return allocations_.emplace_back(tier == Tier::device ? device.allocate(bytes) : device.allocate_on_host(bytes))
        .get();
  };
  PerValue<Tier, std::byte*, 2> arenas{};
  std::int64_t disk_bytes = 0;
  for (const Buffer& buffer : stage_.buffers) {
    Located memory{{nullptr, buffer.dtype, buffer.elements_on(plan.mesh, rank)}, buffer.tier};
    if (buffer.tier == Tier::disk) {
      memory.offset_bytes = std::exchange(disk_bytes, disk_bytes + round_up(memory.elements.bytes() + 1, 4096));
    } else if (buffer.lifetime == Lifetime::transient) {
      std::byte*& arena = arenas[buffer.tier];
      if (arena == nullptr) arena = allocate(stage_.arena_bytes[buffer.tier], buffer.tier);
      memory.elements.data = arena + buffer.arena_offset_bytes;
    } else {
      memory.elements.data = allocate(memory.elements.bytes(), buffer.tier);
    }
    buffers_.add(memory);
  }
  if (disk_bytes > 0) spill_file_ = std::make_unique<SpillFile>(spill_folder, disk_bytes);
  const Layout& layout = stage_.layout;
  for (const BucketId id : layout.buckets.ids()) {
    add_slices(id, layout.owned(id, plan.mesh, rank), owned_.emplace_back());
    add_slices(id, layout.counted(id, plan.mesh, rank), counted_);
  }
}

Elements RankState::view(BucketId bucket, const BucketView& view) const {
  return buffer(view.buffer).slice(stage_.range_of(bucket, view, plan_.mesh, rank_));
}

Located RankState::own(BucketId bucket, BufferId resident, Range of_group) const {
  if (!resident) return {};
  return buffers_[resident]
      .slice(stage_.range_of(bucket, stage_.own_part(bucket, resident), plan_.mesh, rank_))
      .slice(of_group.shifted(-stage_.layout.owned(bucket, plan_.mesh, rank_).begin));
}

void RankState::read(const Located& from, void* into) const {
  const std::span bytes(static_cast<std::byte*>(into), from.elements.bytes());
  if (from.tier == Tier::device) return device_.download(from.elements.data, bytes);
  if (from.tier == Tier::disk) return spill_file_->read(from.offset_bytes, bytes);
  device_.synchronize();
  std::memcpy(into, from.elements.data, bytes.size());
}

void RankState::write(const void* from, const Located& into) const {
  const std::span bytes(static_cast<const std::byte*>(from), into.elements.bytes());
  if (into.tier == Tier::device) return device_.upload(bytes, into.elements.data);
  if (into.tier == Tier::disk) return spill_file_->write(into.offset_bytes, bytes);
  device_.synchronize();
  std::memcpy(into.elements.data, from, bytes.size());
}

void RankState::add_slices(BucketId bucket, Range of_group, std::vector<StateSlice>& slices) const {
  const Group& group = stage_.layout.group_of(bucket);
  const Residents& residents = group.residents;
  // In fp32 the weights may be their own master.
  const BufferId master = residents.master || !group.trainable ? residents.master : residents.weights;
  for (const Placement& placement : group.placements) {
    const Parameter& parameter = parameters_[placement.parameter];
    // What takes several slots goes with its first.
    const Range whole{round_up(of_group.begin, parameter.slots), round_up(of_group.end, parameter.slots)};
    for (const NamedTensor& tensor : parameter.parts) {
      const Range room =
          Range{parameter.slots_for(tensor.elements.begin), parameter.slots_for(tensor.elements.end)}.shifted(
              placement.elements.begin);
      const Range part = overlap(room, whole);
      if (part.empty()) continue;
      const std::int64_t slab = plan_.mesh.index_in(parameter.cut_by - row_axes, rank_);
      const Range places{parameter.values_in(part.begin - room.begin), parameter.values_in(part.end - room.begin)};
      slices.push_back({&parameter, &tensor, tensor.window(plan_.mesh.window_of(parameter.cut_by, rank_)),
                        places.shifted(slab * tensor.elements.size()), own(bucket, residents.weights, part),
                        own(bucket, master, part), own(bucket, residents.gradients, part)});
      std::ranges::transform(residents.optimizer, slices.back().moments.begin(),
                             [&](BufferId moment) { return own(bucket, moment, part); });
      Elements& weights = slices.back().weights.elements;
      if (parameter.slots > 1)
        weights = {weights.data, parameter.nf4_block > 0 ? DType::i32 : DType::f32, weights.bytes() / 4};
    }
  }
}

SavedPieces RankState::pieces_of(std::span<const StateSlice> slices) {
  SavedPieces saved;
  for (const StateSlice& slice : slices) {
    const Range real = overlap(slice.places, {0, slice.window.count_before(slice.tensor->whole_elements())});
    if (real.empty()) continue;
    const auto save = [&](std::string_view kind, const Located& memory) {
      saved.pieces.push_back({slice.tensor->name, std::string(kind), real, memory.elements.dtype,
                              !slice.parameter->trainable, slice.window, slice.parameter->nf4_block});
      saved.memory.push_back(memory.slice({0, stored_count(saved.pieces.back())}));
    };
    save(weights_kind, slice.master ? slice.master : slice.weights);
    for (std::size_t i = 0; i < moment_kinds.size(); ++i) {
      if (slice.moments.at(i)) save(moment_kinds.at(i), slice.moments.at(i));
    }
  }
  return saved;
}

void RankState::load(const TensorSource* source, bool with_moments, std::uint64_t seed) const {
  Loader loader(*this, source, with_moments, seed);
  const auto load_run = [&](const StateSlice& slice, Range run) {
    if (slice.parameter->nf4_block > 0) return loader.quantise(slice, run);
    loader.fetch(slice, weights_kind, run);
    loader.put(slice.weights.slice(run));
    if (slice.master && slice.master.elements.data != slice.weights.elements.data) loader.put(slice.master.slice(run));
    for (std::size_t i = 0; i < moment_kinds.size(); ++i) {
      const Located moment = slice.moments.at(i).slice(run);
      if (moment && loader.holds(slice, moment_kinds.at(i))) {
        loader.fetch(slice, moment_kinds.at(i), run);
        loader.put(moment);
      } else if (moment && moment.tier != Tier::disk) {
        (moment.tier == Tier::host ? device_.host_kernels() : device_.kernels()).run(ZeroArgs{moment.elements});
      }
    }
  };
  for (const std::vector<StateSlice>& of_bucket : owned_) {
    for (const StateSlice& slice : of_bucket) {
      for (std::int64_t begin = 0; begin < slice.places.size(); begin += Loader::run_elements)
        load_run(slice, {begin, std::min(begin + Loader::run_elements, slice.places.size())});
    }
  }
  if (spill_file_) spill_file_->sync();
}

}  // namespace zt
