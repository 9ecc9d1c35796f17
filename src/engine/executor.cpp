#include "engine/executor.hpp"

#include <algorithm>

namespace zt {

Executor::Executor(const Parts& parts)
    : parts_(parts),
      layout_(parts.state.stage().layout),
      places_(parts.model.parameters.size()),
      parameters_(parts.model.parameters.size()) {
  for (const Group& group : layout_.groups) {
    for (const Placement& placement : group.placements) places_[placement.parameter] = placement.elements;
  }
}

void Executor::run(const Program& program, const StepActions& actions, const Observer& observer) {
  actions_ = &actions;
  tickets_.resize(program.transfers);
  const auto length = static_cast<int>(program.instructions.size());
  for (int index = 0; index < length; ++index) {
    if (observer) observer(program, index);
    std::visit([this](const auto& instruction) { execute(instruction); }, program.instructions[index]);
  }
  if (observer) observer(program, length);
}

Elements Executor::bucket_in(BucketId bucket, const BucketBuffer& data) const {
  return parts_.state.buffer(data.buffer).slice(Range{0, layout_.buckets[bucket].whole().size()}.shifted(data.offset));
}

Elements Executor::parameter_in(ParamId parameter, BufferId group) const {
  return parts_.state.buffer(group).slice(places_[parameter]);
}

void Executor::execute(const Compute& compute) {
  UnitCall call{.unit = compute.unit,
                .phase = compute.phase,
                .micro_batch = compute.micro_batch,
                .batch = parts_.replays ? parts_.batches.in_first_place(compute.micro_batch)
                                        : parts_.batches.micro_batch(compute.micro_batch),
                .parameters = parameters_};
  call.batch.loss_sum = actions_->loss_sum;
  replay_key_.assign({static_cast<std::uintptr_t>(compute.unit.value), static_cast<std::uintptr_t>(compute.phase)});
  const Segments& segments = call.batch.segments;
  for (const std::int64_t size : {segments.rows_per_part, segments.count, segments.longest})
    replay_key_.push_back(size);
  const auto keyed = [&](void* address) {
    replay_key_.push_back(reinterpret_cast<std::uintptr_t>(address));
    return address;
  };
  std::ranges::transform(compute.regions, call.regions.begin(),
                         [&](BufferId buffer) { return keyed(buffer ? parts_.state.buffer(buffer).data : nullptr); });
  for (const GroupBuffer& held : compute.weights) {
    keyed(parts_.state.buffer(held.buffer).data);
    for (const Placement& placement : layout_.groups[held.group].placements) {
      parameters_[placement.parameter].weights = parameter_in(placement.parameter, held.buffer).data;
    }
  }
  for (const GradientTarget& target : compute.gradients) {
    ParameterMemory& memory = parameters_[target.parameter];
    memory.gradient = parameter_in(target.parameter, target.into.buffer);
    memory.overwrite = target.overwrite;
    keyed(memory.gradient.data);
    replay_key_.push_back(target.overwrite ? 1 : 0);
  }
  if (parts_.replays) {
    parts_.device.replay(replay_key_, [&] { parts_.runner.run(call); });
  } else {
    parts_.runner.run(call);
  }
}

void Executor::execute(const Gather& gather) {
  tickets_[gather.transfer] =
      start_gather(parts_.state, parts_.communicator, gather.bucket, parts_.state.buffer(gather.into));
}

void Executor::execute(const Narrow& narrow) {
  parts_.device.kernels().combine(
      {.out = as_row(bucket_in(narrow.bucket, narrow.into)), .a = as_row(bucket_in(narrow.bucket, narrow.from))});
}

void Executor::execute(const Reduce& reduce) {
  const Elements data = bucket_in(reduce.bucket, reduce.data);
  tickets_[reduce.transfer] =
      layout_.zero_stage == 0
          ? parts_.communicator.all_reduce(Team::replicas, data)
          : parts_.communicator.reduce_scatter(Team::replicas, data, layout_.buckets[reduce.bucket].bounds);
}

void Executor::execute(const Collect& collect) {
  const Range owned = layout_.owned(collect.bucket, parts_.state.replica());
  if (owned.empty()) return;
  const Range within = owned.shifted(-layout_.buckets[collect.bucket].whole().begin);
  const Matrix shard = as_row(parts_.state.slice(parts_.state.shard(collect.bucket).gradient));
  parts_.device.kernels().combine({.out = shard,
                                   .a = as_row(bucket_in(collect.bucket, collect.from).slice(within)),
                                   .b = collect.overwrite ? Matrix{} : shard});
}

void Executor::execute(const SumShared& sum) {
  tickets_[sum.transfer] =
      parts_.communicator.all_reduce(Team::ends, parts_.state.slice(parts_.state.shard(sum.bucket).gradient));
}

void Executor::execute(const Exchange& exchange) {
  const auto fill = [&](std::vector<Parcel>& parcels, const std::vector<Message>& messages) {
    parcels.clear();
    for (const Message& message : messages)
      parcels.push_back({parts_.state.buffer(message.buffer), message.peer_stage});
  };
  fill(sends_, exchange.sends);
  fill(receives_, exchange.receives);
  tickets_[exchange.transfer] = parts_.communicator.exchange(Team::pipeline, sends_, receives_);
}

void Executor::execute(const Wait& wait) { parts_.communicator.wait(tickets_[wait.transfer]); }

Teams teams_of(const Plan& plan, int rank) {
  const Mesh& mesh = plan.mesh;
  const int own_stage = mesh.stage_of(rank);
  std::vector<int> world;
  std::vector<int> replicas;
  std::vector<int> pipeline;
  for (int other = 0; other < mesh.world_size(); ++other) {
    world.push_back(other);
    if (mesh.stage_of(other) == own_stage) replicas.push_back(other);
    if (mesh.replica_of(other) == mesh.replica_of(rank)) pipeline.push_back(other);
  }
  std::vector<int> ends;
  if (std::ranges::any_of(plan.stages[own_stage].layout.groups, &Group::shared))
    ends = {pipeline.front(), pipeline.back()};
  return {world, replicas, pipeline, ends};
}

}  // namespace zt
