#include "plan/predict.hpp"

#include <algorithm>
#include <numeric>
#include <set>
#include <span>

#include "plan/arena.hpp"
#include "plan/traffic.hpp"

namespace zt {
namespace {

constexpr std::int64_t cuda_workspace_bytes = std::int64_t{32} << 20U;
/// Allowances, not measurements: the driver's own share with a fresh context; kernels, which load at their first use,
/// with the allocator's rounding; and the most that users report of NCCL.
constexpr std::int64_t cuda_context_bytes = std::int64_t{1024} << 20U;
constexpr std::int64_t kernel_code_bytes = std::int64_t{384} << 20U;
constexpr std::int64_t nccl_group_bytes = std::int64_t{700} << 20U;

std::int64_t total(const BytesByPurpose& bytes) { return std::accumulate(bytes.begin(), bytes.end(), std::int64_t{0}); }

/// The arena, by what it holds when it is fullest. What packing loses counts as buffers.
BytesByPurpose arena_by_purpose(const StagePlan& stage) {
  const planner::Lifetimes lifetimes =
      planner::lifetimes_in(Tier::device, stage, planner::find_lifetimes(stage, stage.train));
  const std::int64_t fullest = planner::find_fullest(stage, lifetimes).instruction;
  BytesByPurpose bytes{};
  for (const BufferId id : lifetimes.ids()) {
    if (lifetimes[id].begin > fullest || lifetimes[id].end <= fullest) continue;
    bytes[stage.buffers[id].purpose] += planner::arena_footprint(stage.buffers[id]);
  }
  bytes[Purpose::buffers] += stage.arena_bytes[Tier::device] - total(bytes);
  return bytes;
}

/// The most that LibTorch holds outside the arena.
BytesByPurpose library_peak(const StagePlan& stage, const ModelProfile& model) {
  BytesByPurpose peak{};
  BytesByPurpose now{};
  for (const Instruction& instruction : stage.train.instructions) {
    const auto* compute = std::get_if<Compute>(&instruction);
    if (compute == nullptr) continue;
    const UnitProfile& unit = model.units[compute->unit];
    const std::int64_t graph_bytes = unit.phases[Phase::backward].runs ? unit.autograd_bytes : 0;
    const Phase builds_graph = unit.phases[Phase::forward].runs ? Phase::forward : Phase::backward;
    if (compute->phase == builds_graph) now[Purpose::activations] += graph_bytes;
    now[Purpose::buffers] = unit.phases[compute->phase].library_bytes;
    if (total(now) > total(peak)) peak = now;
    if (compute->phase == Phase::backward) now[Purpose::activations] -= graph_bytes;
  }
  return peak;
}

void add_memory(const StagePlan& stage, const Mesh& mesh, const ModelProfile& model, std::int64_t fixed_bytes,
                std::span<RankPrediction> ranks) {
  BytesByPurpose common = arena_by_purpose(stage);
  const BytesByPurpose library = library_peak(stage, model);
  common[Purpose::activations] += library[Purpose::activations];
  common[Purpose::buffers] += library[Purpose::buffers] + fixed_bytes;
  for (RankPrediction& rank : ranks) {
    rank.peak_by_purpose = common;
    rank.offloaded_bytes = stage.arena_bytes[Tier::host];
  }
  for (const Buffer& buffer : stage.buffers) {
    if (buffer.lifetime == Lifetime::transient) continue;
    for (RankPrediction& rank : ranks) {
      const std::array sums{&rank.peak_by_purpose[buffer.purpose], &rank.offloaded_bytes, &rank.disk_bytes};
      *sums.at(static_cast<std::size_t>(buffer.tier)) += buffer.elements_on(mesh, rank.rank) * size_of(buffer.dtype);
    }
  }
  for (RankPrediction& rank : ranks) {
    rank.peak_tensor_bytes = total(rank.peak_by_purpose);
    rank.host_bytes = rank.offloaded_bytes;
  }
}

/// NCCL has a group for each set of several ranks that a rank communicates in.
std::int64_t count_nccl_groups(const Plan& plan, int rank) {
  std::set<std::vector<int>> groups;
  for (const Axes team : plan.teams) {
    if (std::vector<int> members = plan.mesh.members(team, rank); members.size() > 1) groups.insert(std::move(members));
  }
  return std::ssize(groups);
}

void add_gpu_overhead(const Plan& plan, const Config& config, const ModelProfile& model,
                      std::span<RankPrediction> ranks) {
  const StagePlan& stage = plan.stages[ranks.front().stage];
  const std::int64_t groups = count_nccl_groups(plan, ranks.front().rank);
  // Graphs keep LibTorch's temporaries for good, and work that has no graph yet needs its own beside them.
  const std::int64_t warm_up_bytes =
      config.compile == CompileMode::reduce_overhead ? total(library_peak(stage, model)) : 0;
  for (RankPrediction& rank : ranks) {
    rank.late_overhead_bytes = kernel_code_bytes + warm_up_bytes;
    rank.overhead_bytes = gpu_overhead_bytes(groups) + warm_up_bytes;
  }
}

/// The values in a range of a group, without its padding.
std::int64_t parameter_elements(const ModelProfile& model, const Group& group, Range range) {
  auto placement = std::ranges::upper_bound(group.placements, range.begin, {},
                                            [](const Placement& place) { return place.elements.end; });
  std::int64_t elements = 0;
  for (; placement != group.placements.end() && placement->elements.begin < range.end; ++placement) {
    elements += model.parameters[placement->parameter].values_in(overlap(placement->elements, range).size());
  }
  return elements;
}

void add_ownership(const StagePlan& stage, const Mesh& mesh, const ModelProfile& model,
                   std::span<RankPrediction> ranks) {
  for (const BucketId id : stage.layout.buckets.ids()) {
    const Group& group = stage.layout.group_of(id);
    // Offloaded state is saved without a snapshot.
    std::int64_t saved_bytes = size_of(DType::f32);
    for (const BufferId moment : group.residents.optimizer) saved_bytes += size_of(stage.buffers[moment].dtype);
    if (!group.trainable || group.sharding.state_in != Tier::device) saved_bytes = 0;
    for (RankPrediction& rank : ranks) {
      rank.owned_elements += parameter_elements(model, group, stage.layout.owned(id, mesh, rank.rank));
      rank.host_bytes += parameter_elements(model, group, stage.layout.counted(id, mesh, rank.rank)) * saved_bytes;
    }
  }
}

}  // namespace

Prediction predict(const Plan& plan, const Config& config, const ModelProfile& model, bool cuda) {
  const std::int64_t tokens = config.batch.micro_size * config.data.sequence_length * plan.micro_batches;
  // A rank's pairs and their tokens' weights, and the margins of all ranks' pairs.
  const std::int64_t pairs_bytes =
      config.dpo ? (tokens / plan.micro_batches * 4) +
                       (config.data.pairs_per_row() *
                        ((config.batch.micro_size * plan.micro_batches * 20) + (config.batch.global_size * 4)))
                 : 0;
  const std::int64_t fixed_bytes = model.constant_bytes + (tokens * batch_bytes_per_token) + pairs_bytes +
                                   (cuda ? cuda_workspace_bytes : 0) +
                                   (cuda && config.offload.moves_parameters() ? conversion_room_bytes : 0);
  Prediction prediction{.bubble_fraction = bubble_fraction(plan)};
  for (int rank = 0; rank < plan.mesh.world_size(); ++rank) {
    prediction.ranks.push_back({.rank = rank, .stage = plan.mesh.stage_of(rank)});
  }
  for (int stage = 0; stage < plan.mesh.stages(); ++stage) {
    const auto ranks = std::span(prediction.ranks).subspan(plan.mesh.first_rank_of(stage), plan.mesh.stage_ranks());
    add_memory(plan.stages[stage], plan.mesh, model, fixed_bytes, ranks);
    if (cuda) add_gpu_overhead(plan, config, model, ranks);
    add_ownership(plan.stages[stage], plan.mesh, model, ranks);
    add_traffic(plan.stages[stage], plan.mesh, model, config.launch.nproc_per_node, ranks);
  }
  return prediction;
}

double bubble_fraction(const Plan& plan) {
  if (plan.mesh.stages() == 1) return 0;
  double busy = 0;
  double length = 0;
  for (const TimedTask& task : plan.timeline) {
    busy += task.end - task.start;
    length = std::max(length, task.end);
  }
  return 1 - (busy / (length * plan.mesh.stages()));
}

std::int64_t gpu_overhead_bytes(std::int64_t nccl_groups) {
  return cuda_context_bytes + kernel_code_bytes + (nccl_groups * nccl_group_bytes);
}

std::int64_t largest_peak(const Prediction& prediction) {
  return std::ranges::max(prediction.ranks, {}, &RankPrediction::peak_tensor_bytes).peak_tensor_bytes;
}

std::int64_t largest_device_need(const Prediction& prediction) {
  return std::ranges::max(prediction.ranks, {}, &RankPrediction::device_bytes).device_bytes();
}

std::int64_t most_collectives(const Prediction& prediction) {
  return std::ranges::max(prediction.ranks, {}, &RankPrediction::collectives_per_step).collectives_per_step;
}

std::int64_t most_bytes_sent(const Prediction& prediction) {
  return std::ranges::max(prediction.ranks, {}, &RankPrediction::bytes_sent_per_step).bytes_sent_per_step;
}

std::int64_t most_bytes_between_nodes(const Prediction& prediction) {
  return std::ranges::max(prediction.ranks, {}, &RankPrediction::bytes_between_nodes_per_step)
      .bytes_between_nodes_per_step;
}

std::int64_t largest_host_need(const Prediction& prediction, int ranks_per_node, bool cuda) {
  std::int64_t largest = 0;
  std::int64_t on_node = 0;
  for (const RankPrediction& rank : prediction.ranks) {
    if (rank.rank % ranks_per_node == 0) on_node = 0;
    on_node += rank.host_bytes + (cuda ? 0 : rank.peak_tensor_bytes);
    largest = std::max(largest, on_node);
  }
  return largest;
}

}  // namespace zt
