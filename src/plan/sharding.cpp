#include "plan/sharding.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <span>
#include <utility>

#include "support/error.hpp"

namespace zt::planner {
namespace {

using Tensors = std::vector<ParamId>;

/// The owner that each tensor was dealt to.
using Owners = Table<ParamId, int>;
constexpr int sliced = -1;

std::int64_t elements_of(const Inputs& inputs, ParamId tensor) { return inputs.model.parameters[tensor].elements(); }

/// One offset serves a group's weights, its gradients and their copy on the wire, so the narrowest dtype decides.
std::int64_t alignment_elements(const Inputs& inputs, int granule) {
  return std::lcm(
      granule, alignment_bytes / std::min(size_of(inputs.model.dtype), size_of(inputs.config.precision.reduce_dtype)));
}

std::int64_t largest_bucket(const Inputs& inputs, std::int64_t multiple_of) {
  return std::max(multiple_of, inputs.config.zero.reduce_bucket_size / multiple_of * multiple_of);
}

/// Sorts a stage's tensors into groups. A group is what is allocated and freed as one, where a unit's gradients or
/// weights come and go.
std::vector<Tensors> group_tensors(const Inputs& inputs, const std::vector<UnitId>& units) {
  std::vector<Tensors> groups;
  std::map<std::pair<bool, Sharding>, Tensors> open;  // By whether they are frozen.
  const auto close = [&](bool all) {
    for (auto& [kind, tensors] : open) {
      const auto& [frozen, sharding] = kind;
      if (!tensors.empty() && (all || sharding.weights_by_unit() || (sharding.gradients_by_unit() && !frozen)))
        groups.push_back(std::exchange(tensors, {}));
    }
  };
  std::vector<bool> placed(inputs.model.parameters.size());
  for (const UnitId unit : units) {
    for (const ParamId tensor : inputs.model.units[unit].parameters) {
      if (placed[tensor.value]) continue;
      placed[tensor.value] = true;
      const bool trains = inputs.model.parameters[tensor].trainable;
      const Sharding& sharding = inputs.shardings[tensor];
      if (inputs.is_tied(tensor) ||
          (trains && sharding.gradients_by_unit() && !inputs.config.zero.contiguous_gradients)) {
        groups.push_back({tensor});
      } else {
        open[{!trains, sharding}].push_back(tensor);
      }
    }
    close(false);
  }
  close(true);
  return groups;
}

bool is_shared(const Inputs& inputs, ParamId tensor) { return inputs.is_tied(tensor) && inputs.mesh.stages() > 1; }

/// Round-robin. A tensor above half an owner's share would unbalance the deal, and a shared one must be cut
/// alike on both stages, so those are sliced.
Owners deal_tensors(const Inputs& inputs, const std::vector<Tensors>& groups) {
  Owners owners(inputs.model.parameters.size(), sliced);
  if (!inputs.config.zero.round_robin_gradients) return owners;
  Tensors deck;
  std::int64_t total = 0;
  for (const Tensors& group : groups) {
    for (const ParamId tensor : group) {
      const Sharding& sharding = inputs.shardings[tensor];
      if (!inputs.model.parameters[tensor].trainable || !sharding.state || sharding.weights) continue;
      deck.push_back(tensor);
      total += elements_of(inputs, tensor);
    }
  }
  std::ranges::stable_sort(deck, [&](ParamId a, ParamId b) { return elements_of(inputs, a) > elements_of(inputs, b); });
  int turn = 0;
  for (const ParamId tensor : deck) {
    const int count = inputs.mesh.size(inputs.shardings[tensor].state);
    if (is_shared(inputs, tensor) || 2 * elements_of(inputs, tensor) * count > total) continue;
    owners[tensor] = turn++ % count;
  }
  return owners;
}

/// Appends tensors, and the buckets that hold them, to one group of a layout.
struct GroupBuilder {
  const Inputs& inputs;
  Layout& layout;
  GroupId id;

  [[nodiscard]] int owner_count() const { return inputs.mesh.size(layout.groups[id].sharding.state); }
  [[nodiscard]] int granule() const { return layout.groups[id].sharding.granule; }
  [[nodiscard]] std::int64_t alignment() const { return alignment_elements(inputs, granule()); }
  [[nodiscard]] std::int64_t end() const { return layout.groups[id].elements; }

  void place(ParamId tensor) const {
    Group& group = layout.groups[id];
    group.placements.push_back({tensor, {group.elements, group.elements + elements_of(inputs, tensor)}});
    group.elements += round_up(elements_of(inputs, tensor), alignment());
  }

  void add_bucket(std::vector<std::int64_t> bounds) const {
    layout.groups[id].buckets.push_back(layout.buckets.add({.group = id, .bounds = std::move(bounds)}));
  }

  /// The short bucket comes first: backward finishes it last, when no compute is left to hide its reduction.
  void add_sliced(std::span<const ParamId> tensors) const {
    const int count = owner_count();
    const std::int64_t full = full_bucket_elements(inputs, granule());
    std::int64_t begin = end();
    for (const ParamId tensor : tensors) place(tensor);
    layout.groups[id].elements = begin + round_up(end() - begin, inputs.most_owners() * alignment());
    while (begin < end()) {
      const std::int64_t size = ((end() - begin - 1) % full) + 1;
      std::vector<std::int64_t> bounds(count + 1);
      for (int owner = 0; owner <= count; ++owner) bounds[owner] = begin + (size / count * owner);
      add_bucket(std::move(bounds));
      begin += size;
    }
  }

  /// Tensors lie in the order of their owners, so that each one's part of a bucket is one range.
  void add_dealt(Tensors tensors, const Owners& owners) const {
    std::ranges::stable_sort(tensors, [&](ParamId a, ParamId b) { return owners[a] < owners[b]; });
    std::vector<std::int64_t> parts(owner_count() + 1, end());
    for (const ParamId tensor : tensors) {
      place(tensor);
      std::fill(parts.begin() + owners[tensor] + 1, parts.end(), end());
    }
    const std::int64_t full = largest_bucket(inputs, alignment());
    for (std::int64_t begin = parts.front(); begin < end(); begin += full) {
      std::vector<std::int64_t> bounds = parts;
      for (std::int64_t& bound : bounds) bound = std::clamp(bound, begin, begin + full);
      add_bucket(std::move(bounds));
    }
  }

  /// Keeps to the model's order from one bucket to the next, so that backward finishes them one by one.
  void add_all(const Tensors& tensors, const Owners& owners) const {
    const bool any_dealt = std::ranges::any_of(tensors, [&](ParamId tensor) { return owners[tensor] != sliced; });
    if (!any_dealt) {
      add_sliced(tensors);
      return;
    }
    Tensors hand;
    std::int64_t held = 0;
    for (const ParamId& tensor : tensors) {
      if (owners[tensor] == sliced) {
        add_sliced({&tensor, 1});
        continue;
      }
      const std::int64_t size = round_up(elements_of(inputs, tensor), alignment());
      if (held + size > inputs.config.zero.reduce_bucket_size) {
        add_dealt(hand, owners);
        hand.clear();
        held = 0;
      }
      hand.push_back(tensor);
      held += size;
    }
    add_dealt(hand, owners);
  }
};

Layout make_layout(const Inputs& inputs, const std::vector<UnitId>& units) {
  Layout layout;
  const std::vector<Tensors> groups = group_tensors(inputs, units);
  const Owners owners = deal_tensors(inputs, groups);
  for (const Tensors& tensors : groups) {
    const ParamId first = tensors.front();
    const GroupId id = layout.groups.add({.trainable = inputs.model.parameters[first].trainable,
                                          .shared = is_shared(inputs, first),
                                          .sharding = inputs.shardings[first]});
    GroupBuilder{inputs, layout, id}.add_all(tensors, owners);
  }
  return layout;
}

/// Lines up each owner's parts of some groups' buckets. Returns each owner's total.
std::vector<std::int64_t> assign_shard_offsets(Layout& layout, const std::vector<GroupId>& groups, int owners) {
  std::vector<std::int64_t> totals(owners);
  for (const GroupId group : groups) {
    for (const BucketId id : layout.groups[group].buckets) {
      Bucket& bucket = layout.buckets[id];
      bucket.shard_offsets = totals;
      for (int owner = 0; owner < owners; ++owner) totals[owner] += bucket.part(owner).size();
    }
  }
  return totals;
}

std::size_t moments_of(const OptimizerConfig& optimizer, const Sharding& sharding) {
  if (optimizer.type == OptimizerType::sgd) return optimizer.momentum != 0 ? 1 : 0;
  return sharding.orthogonalised ? 1 : 2;
}

/// For groups that are alike. What is cut or offloaded lies in one buffer for all of them, and what is whole in one for
/// each.
void add_residents(const Inputs& inputs, const std::vector<GroupId>& groups, StagePlan& stage) {
  const Group& first = stage.layout.groups[groups.front()];
  const Sharding& sharding = first.sharding;
  const std::vector<std::int64_t> totals = assign_shard_offsets(stage.layout, groups, inputs.mesh.size(sharding.state));
  const auto sharded = [&](Purpose purpose, DType dtype, Tier tier) {
    return stage.buffers.add({purpose, Lifetime::sharded, dtype, 0, sharding.state, totals, 0, tier});
  };
  Residents common;
  if (sharding.weights_by_unit())
    common.weights = sharded(Purpose::parameters, inputs.model.dtype, sharding.weights_in);
  if (first.trainable) {
    if (sharding.gradients_by_unit())
      common.gradients = sharded(Purpose::gradients, inputs.gradient_dtype(), sharding.gradients_in());
    if (inputs.model.dtype != DType::f32 || sharding.weights_in != sharding.state_in)
      common.master = sharded(Purpose::optimizer, DType::f32, sharding.state_in);
    common.optimizer.resize(moments_of(inputs.config.optimizer, sharding));
    for (BufferId& buffer : common.optimizer)
      buffer = sharded(Purpose::optimizer, inputs.config.optimizer.state_dtype, sharding.state_in);
  }
  for (const GroupId id : groups) {
    Group& group = stage.layout.groups[id];
    const auto whole = [&](Purpose purpose, DType dtype) {
      return stage.buffers.add({purpose, Lifetime::resident, dtype, group.elements});
    };
    group.residents = common;
    if (!sharding.weights_by_unit()) group.residents.weights = whole(Purpose::parameters, inputs.model.dtype);
    if (!sharding.gradients_by_unit() && group.trainable)
      group.residents.gradients = whole(Purpose::gradients, inputs.gradient_dtype());
  }
}

}  // namespace

void distribute(Inputs& inputs, int world_size) {
  const int stage = inputs.config.zero.stage;
  const int data_ranks = world_size / inputs.config.ranks_per_replica();
  int shards = inputs.config.zero.shard_size > 0 ? inputs.config.zero.shard_size : data_ranks;
  if (stage == 0) shards = inputs.config.parallel.expert > 1 ? data_ranks : 1;
  expect(data_ranks % shards == 0, "the data-parallel ranks form whole groups");
  const RowRanks& parallel = inputs.config.parallel;
  inputs.mesh.sizes = {inputs.config.pipeline.stages, data_ranks / shards, shards, parallel.context, parallel.tensor};
  inputs.mesh.expert_ranks = parallel.expert;
  for (const Parameter& parameter : inputs.model.parameters) {
    const Axes owners =
        inputs.mesh.spanned(stage_axes_for(parameter.cut_by)) - parameter.cut_by - Axes{Axis::replica, Axis::tensor};
    const auto cut_from = [&](int lowest) { return stage >= lowest ? owners : Axes{}; };
    // Of what is offloaded, a rank keeps only the part that it owns.
    const OffloadConfig& offload = inputs.config.offload;
    inputs.shardings.add({.state = cut_from(1),
                          .gradients = cut_from(offload.optimizer == Tier::device ? 2 : 1),
                          .weights = cut_from(offload.weights == Tier::device ? 3 : 1),
                          .windows = parameter.cut_by,
                          .state_in = offload.optimizer,
                          .weights_in = offload.weights,
                          .orthogonalised = inputs.config.optimizer.type == OptimizerType::muon &&
                                            parameter.trainable && parameter.parts.front().matrices > 0,
                          .granule = parameter.nf4_block > 0 ? parameter.slots : 1});
  }
}

std::int64_t full_bucket_elements(const Inputs& inputs, int granule) {
  return largest_bucket(inputs, inputs.most_owners() * alignment_elements(inputs, granule));
}

void shard_stage(const Inputs& inputs, StagePlan& stage) {
  stage.layout = make_layout(inputs, stage.units);
  std::map<std::pair<bool, Sharding>, std::vector<GroupId>> alike;
  for (const GroupId id : stage.layout.groups.ids()) {
    alike[{stage.layout.groups[id].trainable, stage.layout.groups[id].sharding}].push_back(id);
  }
  for (const auto& [kind, groups] : alike) add_residents(inputs, groups, stage);
}

Table<ParamId, GroupId> groups_by_parameter(const Inputs& inputs, const Layout& layout) {
  Table<ParamId, GroupId> groups(inputs.model.parameters.size());
  for (const GroupId id : layout.groups.ids()) {
    for (const Placement& placement : layout.groups[id].placements) groups[placement.parameter] = id;
  }
  return groups;
}

}  // namespace zt::planner
