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

Elements Executor::parameter_in(ParamId parameter, BufferId group) const {
  return parts_.state.buffer(group).slice(places_[parameter]);
}

void Executor::execute(const Compute& compute) {
  UnitCall& call = call_ = {.unit = compute.unit,
                            .phase = compute.phase,
                            .micro_batch = compute.micro_batch,
                            .row_rank = parts_.plan.mesh.index_in(row_axes, parts_.state.rank()),
                            .expert_rank = parts_.plan.mesh.index_in({Axis::expert}, parts_.state.rank()),
                            .batch = parts_.replays ? parts_.batches.in_first_place(compute.micro_batch)
                                                    : parts_.batches.micro_batch(compute.micro_batch),
                            .parameters = parameters_};
  call.batch.loss_sum = actions_->loss_sum;
  call.batch.balance_sums = actions_->balance_sums;
  call.batch.preference.reward_sums = actions_->reward_sums;
  call.batch.sampling = actions_->sampling;
  replay_key_.assign({static_cast<std::uintptr_t>(compute.unit.value), static_cast<std::uintptr_t>(compute.phase)});
  const Segments& segments = call.batch.segments;
  for (const std::int64_t size : {segments.rows_per_part, segments.count, segments.longest})
    replay_key_.push_back(size);
  const auto keyed = [&](void* address) {
    replay_key_.push_back(reinterpret_cast<std::uintptr_t>(address));
    return address;
  };
  call.regions.resize(compute.regions.size());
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
  replay_key_.push_back(0);
  run_span();
}

void Executor::execute(const Resume& resume) {
  replay_key_.back() = call_.span = resume.span;
  run_span();
}

void Executor::run_span() {
  // A graph cannot be empty.
  if (parts_.replays && !parts_.model.units[call_.unit].phases[call_.phase].spans.at(call_.span).empty()) {
    parts_.device.replay(replay_key_, [&] { parts_.runner.run(call_); });
  } else {
    parts_.runner.run(call_);
  }
}

void Executor::execute(const Redistribute& transfer) {
  const auto elements = [&](const BufferSlice& slice) {
    return Elements{static_cast<std::byte*>(parts_.state.buffer(slice.buffer).data) + slice.bytes.begin, transfer.dtype,
                    slice.bytes.size() / size_of(transfer.dtype)};
  };
  const Elements from = elements(transfer.from);
  const Elements into = elements(transfer.into);
  const int ranks = parts_.plan.mesh.size(transfer.axes);
  equal_bounds_.clear();
  for (int rank = 0; rank <= ranks; ++rank) equal_bounds_.push_back(std::max(from.count, into.count) / ranks * rank);
  const Team team = team_of(parts_.plan, transfer.axes);
  auto& ticket = tickets_[transfer.transfer];
  switch (transfer.kind) {
    case Redistribution::Kind::all_gather:
      ticket = parts_.communicator->all_gather(team, from, into, equal_bounds_);
      break;
    case Redistribution::Kind::reduce_scatter:
      ticket = parts_.communicator->reduce_scatter(team, from, into, equal_bounds_);
      break;
    case Redistribution::Kind::all_to_all:
      sends_.clear();
      receives_.clear();
      for (int peer = 0; peer < ranks; ++peer) {
        sends_.push_back({from.slice({equal_bounds_[peer], equal_bounds_[peer + 1]}), peer});
        receives_.push_back({into.slice({equal_bounds_[peer], equal_bounds_[peer + 1]}), peer});
      }
      ticket = parts_.communicator->exchange(team, sends_, receives_);
  }
}

void Executor::execute(const Collective& collective) {
  const Team team = team_of(parts_.plan, collective.axes);
  const Elements data = parts_.state.view(collective.bucket, collective.data);
  const std::vector<std::int64_t>& bounds = layout_.buckets[collective.bucket].bounds;
  auto& ticket = tickets_[collective.transfer];
  switch (collective.kind) {
    case Collective::Kind::all_gather:
      ticket =
          parts_.communicator->all_gather(team, parts_.state.view(collective.bucket, collective.source), data, bounds);
      break;
    case Collective::Kind::reduce_scatter:
      ticket = parts_.communicator->reduce_scatter(
          team, data,
          parts_.state.view(collective.bucket, {collective.data.buffer, Extent::part, collective.data.offset}), bounds);
      break;
    case Collective::Kind::all_reduce:
      ticket = parts_.communicator->all_reduce(team, data);
  }
}

void Executor::execute(const Copy& copy) {
  const auto side = [&](const BucketView& view) {
    return copy.bucket ? parts_.state.view(copy.bucket, view) : parts_.state.buffer(view.buffer);
  };
  const Elements from = side(copy.from);
  const Elements into = side(copy.into);
  if (copy.transfer) {
    const bool to_host = parts_.state.stage().buffers[copy.into.buffer].tier == Tier::host;
    tickets_[copy.transfer] = parts_.device.start({from, into, to_host, copy.adds});
  } else if (into.count > 0) {
    parts_.device.kernels().run(CombineArgs{as_row(into), as_row(from), copy.adds ? as_row(into) : Matrix{}});
  }
}

void Executor::execute(const Exchange& exchange) {
  const auto fill = [&](std::vector<Parcel>& parcels, const std::vector<Message>& messages) {
    parcels.clear();
    for (const Message& message : messages)
      parcels.push_back({parts_.state.buffer(message.buffer), message.peer_stage});
  };
  fill(sends_, exchange.sends);
  fill(receives_, exchange.receives);
  tickets_[exchange.transfer] = parts_.communicator->exchange(Team::pipeline, sends_, receives_);
}

void Executor::execute(const Wait& wait) {
  const auto& ticket = tickets_[wait.transfer];
  const auto* move = std::get_if<MoveId>(&ticket);
  move != nullptr ? parts_.device.wait(*move) : parts_.communicator->wait(std::get<Ticket>(ticket));
}

Team team_of(const Plan& plan, Axes axes) {
  return static_cast<Team>(std::ranges::find(plan.teams, axes) - plan.teams.begin());
}

Teams teams_of(const Plan& plan, int rank) {
  Teams teams;
  for (const Axes axes : plan.teams) teams.push_back(plan.mesh.members(axes, rank));
  return teams;
}

}  // namespace zt
