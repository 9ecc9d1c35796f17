// Checks that every unit has one stage, and every element one place and one owner.

#include <algorithm>
#include <numeric>
#include <set>

#include "plan/verify/rules.hpp"

namespace zt::verifier {
namespace {

void check_group(const Site& site, const Plan& plan, const Layout& layout, GroupId id) {
  const Group& group = layout.groups[id];
  std::int64_t end = 0;
  int granule = 1;
  for (const Placement& placement : group.placements) {
    const Parameter& parameter = site.model->parameters[placement.parameter];
    site.require(placement.elements.begin >= end && placement.elements.size() == parameter.elements(), Rule::layout,
                 "a parameter overlaps its neighbour, or has a place of the wrong size");
    site.require(parameter.trainable == group.trainable, Rule::layout, "a group mixes frozen and trainable parameters");
    site.require(parameter.cut_by == group.sharding.windows, Rule::layout,
                 "a group takes different windows for copies, or the reverse");
    site.require(placement.elements.begin % parameter.slots == 0, Rule::layout, "a parameter's place is not aligned");
    granule = std::lcm(granule, parameter.slots);
    end = placement.elements.end;
  }
  site.require(end <= group.elements, Rule::layout, "a parameter lies outside its group");
  end = 0;
  for (const BucketId bucket_id : group.buckets) {
    const Bucket& bucket = layout.buckets[bucket_id];
    site.require(bucket.group == id && std::ssize(bucket.bounds) == plan.mesh.size(group.sharding.state) + 1 &&
                     std::ranges::is_sorted(bucket.bounds) && bucket.whole().begin == end,
                 Rule::layout, "a group's buckets, or a bucket's parts, leave a gap or overlap");
    site.require(
        granule == 1 || std::ranges::all_of(bucket.bounds, [&](std::int64_t bound) { return bound % granule == 0; }),
        Rule::layout, "an owner's part ends within a block of NF4, or within a wide element");
    end = bucket.whole().end;
  }
  site.require(end == group.elements, Rule::layout, "a group's buckets do not cover it");
}

void check_sharding(const Site& site, const Mesh& mesh, const StagePlan& stage, const Group& group) {
  const Sharding& sharding = group.sharding;
  const auto [state, gradients, weights, windows] =
      std::tie(sharding.state, sharding.gradients, sharding.weights, sharding.windows);
  site.require(!(state - (mesh.spanned(stage_axes_for(windows)) - windows)) && (!gradients || gradients == state) &&
                   (!weights || weights == state),
               Rule::layout, "weights, gradients and state are not cut along the same data-parallel axes");
  const auto holds = [&](BufferId id, bool cut, Tier tier) {
    if (!id || stage.buffers[id].tier != tier) return false;
    const Buffer& buffer = stage.buffers[id];
    return cut ? buffer.lifetime == Lifetime::sharded && buffer.cut_by == group.sharding.state &&
                     std::ssize(buffer.elements_by_owner) == mesh.size(buffer.cut_by)
               : buffer.lifetime == Lifetime::resident;
  };
  const Residents& residents = group.residents;
  const auto holds_state = [&](BufferId id) { return holds(id, true, sharding.state_in); };
  const bool are_own_master = site.model->dtype == DType::f32 && sharding.weights_in == sharding.state_in;
  const bool has_state = holds(residents.gradients, sharding.gradients_by_unit(), sharding.gradients_in()) &&
                         (are_own_master || holds_state(residents.master)) &&
                         std::ranges::all_of(residents.optimizer, holds_state);
  site.require(
      holds(residents.weights, sharding.weights_by_unit(), sharding.weights_in) && (!group.trainable || has_state),
      Rule::layout,
      "a group lacks a buffer for its weights, its gradients or its state that is cut, and lives, as they do");
}

/// No two pieces of a rank's lasting state may share memory.
void check_shards(const Site& site, const Mesh& mesh, const StagePlan& stage) {
  struct Slice {
    BufferId buffer;
    Range elements;
  };
  std::vector<Slice> slices;
  for (const Bucket& bucket : stage.layout.buckets) {
    const Group& group = stage.layout.groups[bucket.group];
    const int owner = mesh.index_in(group.sharding.state, site.rank);
    const auto add = [&](BufferId id) {
      if (!id) return;
      const Buffer& buffer = stage.buffers[id];
      const Range range = buffer.lifetime == Lifetime::sharded
                              ? Range{0, bucket.part(owner).size()}.shifted(bucket.shard_offsets.at(owner))
                              : bucket.whole();
      site.require(range.begin >= 0 && range.end <= buffer.elements_on(mesh, site.rank), Rule::layout,
                   "a shard does not fit its buffer");
      if (!range.empty()) slices.push_back({id, range});
    };
    for (const BufferId id : {group.residents.weights, group.residents.gradients, group.residents.master}) add(id);
    for (const BufferId id : group.residents.optimizer) add(id);
  }
  std::ranges::sort(slices, {}, [](const Slice& slice) { return std::pair(slice.buffer.value, slice.elements.begin); });
  for (std::size_t i = 1; i < slices.size(); ++i) {
    site.require(slices[i - 1].buffer != slices[i].buffer || slices[i - 1].elements.end <= slices[i].elements.begin,
                 Rule::layout, "two shards overlap");
  }
}

void check_windows(const Site& site, const Mesh& mesh, const Parameter& parameter) {
  const std::vector<int> ranks = mesh.members(parameter.cut_by & row_axes, 0);
  for (const NamedTensor& tensor : parameter.parts) {
    std::vector<Window> windows;
    for (const int rank : ranks) {
      const Window& window = windows.emplace_back(tensor.window(mesh.window_of(parameter.cut_by, rank)));
      site.require(window.count_before(tensor.whole_elements()) <= tensor.elements.size() * tensor.slabs, Rule::layout,
                   "a window does not fit its place");
    }
    site.require(tile(windows, tensor.whole_elements()) && tensor.slabs == mesh.size(parameter.cut_by - row_axes),
                 Rule::layout, "a tensor's windows leave a gap or overlap");
  }
}

/// What the ranks with one window count of a bucket must be all of it, once; and on the last stage nothing of a shared
/// one.
void check_counting(const Site& site, const Mesh& mesh, const Layout& layout) {
  std::set<std::tuple<Sharding, bool, std::vector<std::int64_t>>> seen;
  for (const BucketId id : layout.buckets.ids()) {
    const Group& group = layout.group_of(id);
    const Range whole = layout.buckets[id].whole();
    std::vector<std::int64_t> bounds = layout.buckets[id].bounds;
    for (std::int64_t& bound : bounds) bound -= whole.begin;
    if (!seen.emplace(group.sharding, group.shared, std::move(bounds)).second) continue;
    std::vector<Range> parts;
    for (const int rank : mesh.members(stage_axes_for(group.sharding.windows) - group.sharding.windows, site.rank)) {
      if (const Range part = layout.counted(id, mesh, rank); !part.empty()) parts.push_back(part);
    }
    std::ranges::sort(parts, {}, &Range::begin);
    std::int64_t end = whole.begin;
    for (const Range& part : parts) end = part.begin == end ? part.end : -1;
    site.require(end == (group.shared && site.rank > 0 ? whole.begin : whole.end), Rule::layout,
                 "an element does not count exactly once in the norm");
  }
}

/// Where the stages hold a parameter.
struct Holder {
  int stage = 0;
  GroupId group;
};

void check_twins(const Site& site, const Plan& plan, const std::vector<Holder>& holders) {
  const Layout& layout = plan.stages[holders.front().stage].layout;
  const Group& group = layout.groups[holders.front().group];
  if (holders.size() == 1) {
    site.require(!group.shared, Rule::layout, "a group is marked as shared, and one stage holds it");
    return;
  }
  site.require(holders.size() == 2 && holders[0].stage == 0 && holders[1].stage == plan.mesh.stages() - 1, Rule::layout,
               "a parameter is placed twice, other than on the first and the last stage");
  const Layout& twin_layout = plan.stages.back().layout;
  const Group& twin = twin_layout.groups[holders[1].group];
  const auto same_parts = [&](BucketId a, BucketId b) {
    return layout.buckets[a].bounds == twin_layout.buckets[b].bounds;
  };
  const auto same_place = [](const Placement& a, const Placement& b) {
    return a.parameter == b.parameter && a.elements == b.elements;
  };
  site.require(group.shared && twin.shared && group.sharding == twin.sharding &&
                   std::ranges::equal(group.buckets, twin.buckets, same_parts) &&
                   std::ranges::equal(group.placements, twin.placements, same_place),
               Rule::layout, "a tied tensor is not shared and sliced alike on both of its stages");
}

}  // namespace

void check_layouts(const Plan& plan, const ModelProfile& model) {
  const Site first{.model = &model};
  first.require(std::ssize(plan.stages) == plan.mesh.stages(), Rule::layout, "the mesh has another number of stages");
  Table<UnitId, int> stages_of_unit(model.units.size());
  Table<ParamId, std::vector<Holder>> holders(model.parameters.size());
  for (int index = 0; index < plan.mesh.stages(); ++index) {
    const StagePlan& stage = plan.stages[index];
    const Site site{.model = &model, .rank = plan.mesh.first_rank_of(index)};
    std::size_t buckets = 0;
    Axes cutting;
    for (const GroupId group : stage.layout.groups.ids()) {
      check_sharding(site, plan.mesh, stage, stage.layout.groups[group]);
      cutting = cutting | stage.layout.groups[group].sharding.state;
      check_group(site, plan, stage.layout, group);
      buckets += stage.layout.groups[group].buckets.size();
      for (const Placement& placement : stage.layout.groups[group].placements) {
        holders[placement.parameter].push_back({index, group});
      }
    }
    site.require(buckets == stage.layout.buckets.size(), Rule::layout, "a bucket belongs to no group");
    for (const UnitId unit : stage.units) {
      ++stages_of_unit[unit];
      for (const ParamId parameter : model.units[unit].parameters) {
        site.require(!holders[parameter].empty() && holders[parameter].back().stage == index, Rule::layout,
                     "a unit's parameter has no place on the unit's stage");
      }
    }
    for (const int rank :
         plan.mesh.members(cutting.has(Axis::expert_shard) ? Axes{Axis::shard, Axis::context} : cutting, site.rank))
      check_shards({.model = &model, .rank = rank}, plan.mesh, stage);
    check_counting(site, plan.mesh, stage.layout);
  }
  for (const Parameter& parameter : model.parameters) check_windows(first, plan.mesh, parameter);
  first.require(std::ranges::all_of(stages_of_unit, [](int count) { return count == 1; }), Rule::layout,
                "a unit is on no stage, or on several");
  for (const std::vector<Holder>& of_parameter : holders) {
    first.require(!of_parameter.empty(), Rule::layout, "a parameter is on no stage");
    check_twins(first, plan, of_parameter);
  }
}

}  // namespace zt::verifier
