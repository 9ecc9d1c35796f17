// Brings the weights to the computes that read them, and updates them.

#include <algorithm>
#include <utility>

#include "plan/passes.hpp"
#include "plan/sharding.hpp"

namespace zt::planner {
namespace {

Collective gather(const StagePlan& stage, BucketId bucket, BufferId into, TransferId transfer) {
  const Group& group = stage.layout.group_of(bucket);
  return {.kind = Collective::Kind::all_gather,
          .axes = group.sharding.state,
          .bucket = bucket,
          .data = {into, Extent::whole, stage.layout.buckets[bucket].whole().begin},
          .source = stage.own_part(bucket, group.residents.weights),
          .transfer = transfer};
}

/// Whether a rank keeps all of the group's weights, but loads and updates only its own part.
bool needs_sharing(const Group& group) { return group.sharding.state && !group.sharding.weights; }

void list_weight_groups(const Inputs& inputs, ProgramDraft& draft) {
  const Table<ParamId, GroupId> group_of = groups_by_parameter(inputs, draft.stage.layout);
  for (TimedCompute& timed : draft.computes) {
    Compute& compute = timed.compute;
    for (const ParamId parameter : inputs.profile(compute.unit, compute.phase).weights) {
      const GroupId group = group_of[parameter];
      if (std::ranges::count(compute.weights, group, &GroupBuffer::group) > 0) continue;
      compute.weights.push_back({group, draft.stage.layout.groups[group].residents.weights});
    }
  }
}

/// A group's gathered copy. Uses are counted in computes that read weights.
struct Gathered {
  BufferId buffer;
  std::size_t last_use = 0;
  int micro_batch = 0;
};

/// Whether a gathered copy lasts until this use, although other units come between.
bool worth_keeping(const Inputs& inputs, const Group& group, const Gathered& copy, const Compute& user) {
  // Norms and biases weigh nothing, and gathering them is all latency.
  const auto is_vector = [&](const Placement& place) {
    return inputs.model.parameters[place.parameter].shape.size() < 2;
  };
  if (std::ranges::all_of(group.placements, is_vector)) return true;
  // From the embedding to the head. Memory peaks at the head, which needs the tensor anyway.
  const bool head = user.unit == inputs.chunks.back().back();
  return head && inputs.is_tied(group.placements.front().parameter) && copy.micro_batch == user.micro_batch;
}

/// The gaps in which a group's way to a compute begins, in which its parts are gathered, and in which it ends.
struct Way {
  std::size_t fetch = 0, gather = 0, arrival = 0;
};

BufferId gather_group(const Inputs& inputs, ProgramDraft& draft, GroupId id, const Way& way) {
  const Group& group = draft.stage.layout.groups[id];
  const RingKey ring{.holds = Holds::weights, .index = id.value, .phase = draft.computes[way.arrival].compute.phase};
  const BufferId buffer = draft.new_buffer(ring, Purpose::parameters, inputs.model.dtype, group.elements);
  for (const BucketId bucket : group.buckets) {
    Collective all = gather(draft.stage, bucket, buffer, draft.new_transfer());
    draft.gaps[way.arrival][Priority::waits].emplace_back(Wait{all.transfer});
    std::vector<Instruction>& gathers = draft.gaps[way.gather][Priority::gathers];
    if (group.sharding.weights_in == Tier::host) {
      const BucketView own{buffer, Extent::part, all.data.offset};
      Copy fetch{.bucket = bucket, .from = std::exchange(all.source, own), .into = own, .transfer = all.transfer};
      if (!all.axes) {
        gathers.emplace_back(fetch);
        continue;
      }
      fetch.transfer = draft.new_transfer();
      draft.gaps[way.fetch][Priority::gathers].emplace_back(fetch);
      gathers.emplace_back(Wait{fetch.transfer});
    }
    gathers.emplace_back(all);
  }
  return buffer;
}

void gather_weights(const Inputs& inputs, ProgramDraft& draft) {
  const auto ahead = static_cast<std::size_t>(inputs.config.zero.overlap_comm ? inputs.config.zero.prefetch_units : 0);
  Table<GroupId, Gathered> copies(draft.stage.layout.groups.size());
  std::vector<std::size_t> uses;
  for (std::size_t k = 0; k < draft.computes.size(); ++k) {
    Compute& compute = draft.computes[k].compute;
    if (compute.weights.empty()) continue;
    const std::size_t use = uses.size();
    uses.push_back(k);
    for (GroupBuffer& weights : compute.weights) {
      const Group& group = draft.stage.layout.groups[weights.group];
      if (!group.sharding.weights_by_unit()) continue;
      Gathered& copy = copies[weights.group];
      // It would be fetched again the moment that it was freed.
      const bool in_reach = use - copy.last_use <= ahead + 1;
      if (!copy.buffer || !(in_reach || worth_keeping(inputs, group, copy, compute))) {
        const auto sooner = [&](std::size_t by) { return uses[use - std::min(use, by)]; };
        copy.buffer = gather_group(inputs, draft, weights.group, {sooner(ahead > 0 ? ahead + 1 : 0), sooner(ahead), k});
      }
      copy.last_use = use;
      copy.micro_batch = compute.micro_batch;
      weights.buffer = copy.buffer;
    }
  }
}

}  // namespace

void add_weights(const Inputs& inputs, ProgramDraft& draft) {
  list_weight_groups(inputs, draft);
  gather_weights(inputs, draft);
}

void add_update(const Inputs& inputs, ProgramDraft& draft) {
  const Layout& layout = draft.stage.layout;
  draft.ending.emplace_back(Agree{});
  add_orthogonalisation(inputs, draft);
  const int first = draft.transfers;
  for (const BucketId bucket : layout.buckets.ids()) {
    const Group& group = layout.group_of(bucket);
    if (!group.trainable) continue;
    draft.ending.emplace_back(Update{bucket});
    if (!needs_sharing(group)) continue;
    draft.ending.emplace_back(gather(draft.stage, bucket, group.residents.weights, draft.new_transfer()));
  }
  draft.await_since(first);
}

Program share_weights(const StagePlan& stage) {
  Program program;
  for (const BucketId bucket : stage.layout.buckets.ids()) {
    const Group& group = stage.layout.group_of(bucket);
    if (!needs_sharing(group)) continue;
    const TransferId transfer(program.transfers++);
    program.instructions.emplace_back(gather(stage, bucket, group.residents.weights, transfer));
    program.instructions.emplace_back(Wait{transfer});
  }
  return program;
}

}  // namespace zt::planner
