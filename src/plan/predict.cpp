#include "plan/predict.hpp"

#include <algorithm>
#include <numeric>
#include <span>

#include "plan/arena.hpp"

namespace zt {
namespace {

/// Tokens, labels, positions and segment bounds.
constexpr std::int64_t batch_bytes_per_token = 16;
constexpr std::int64_t cuda_workspace_bytes = std::int64_t{32} << 20U;
/// Allowances, not measurements: the driver's own share with a fresh context; kernels, which load at their first use,
/// with the allocator's rounding; and the most that users report of NCCL.
constexpr std::int64_t cuda_context_bytes = std::int64_t{1024} << 20U;
constexpr std::int64_t kernel_code_bytes = std::int64_t{384} << 20U;
constexpr std::int64_t nccl_group_bytes = std::int64_t{700} << 20U;

std::int64_t total(const BytesByPurpose& bytes) { return std::accumulate(bytes.begin(), bytes.end(), std::int64_t{0}); }

/// The arena, by what it holds when it is fullest. What packing loses counts as buffers.
BytesByPurpose arena_by_purpose(const StagePlan& stage) {
  const planner::Lifetimes lifetimes = planner::find_lifetimes(stage, stage.train);
  const std::int64_t fullest = planner::find_fullest(stage, lifetimes).instruction;
  BytesByPurpose bytes{};
  for (const BufferId id : lifetimes.ids()) {
    if (lifetimes[id].begin > fullest || lifetimes[id].end <= fullest) continue;
    bytes[stage.buffers[id].purpose] += planner::arena_footprint(stage.buffers[id]);
  }
  bytes[Purpose::buffers] += stage.arena_bytes - total(bytes);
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

void add_memory(const StagePlan& stage, const ModelProfile& model, std::int64_t fixed_bytes,
                std::span<RankPrediction> replicas) {
  BytesByPurpose common = arena_by_purpose(stage);
  const BytesByPurpose library = library_peak(stage, model);
  common[Purpose::activations] += library[Purpose::activations];
  common[Purpose::buffers] += library[Purpose::buffers] + fixed_bytes;
  for (RankPrediction& rank : replicas) rank.peak_by_purpose = common;
  for (const Buffer& buffer : stage.buffers) {
    if (buffer.lifetime == Lifetime::transient) continue;
    for (int replica = 0; replica < std::ssize(replicas); ++replica) {
      replicas[replica].peak_by_purpose[buffer.purpose] += buffer.elements_on(replica) * size_of(buffer.dtype);
    }
  }
  for (RankPrediction& rank : replicas) rank.peak_tensor_bytes = total(rank.peak_by_purpose);
}

void add_gpu_overhead(const StagePlan& stage, const Mesh& mesh, const Config& config, const ModelProfile& model,
                      std::span<RankPrediction> replicas) {
  // NCCL has a group for the world, and one for each other set of several ranks that a rank communicates in.
  int groups = mesh.world_size() > 1 ? 1 : 0;
  if (mesh.replicas > 1 && mesh.stages > 1) groups += 2;
  if (mesh.stages > 2 && std::ranges::any_of(stage.layout.groups, &Group::shared)) groups += 1;
  // Graphs keep LibTorch's temporaries for good, and work that has no graph yet needs its own beside them.
  const std::int64_t warm_up_bytes =
      config.compile == CompileMode::reduce_overhead ? total(library_peak(stage, model)) : 0;
  for (RankPrediction& rank : replicas) {
    rank.late_overhead_bytes = kernel_code_bytes + warm_up_bytes;
    rank.overhead_bytes = cuda_context_bytes + (groups * nccl_group_bytes) + rank.late_overhead_bytes;
  }
}

/// The elements of a range of a group that are not padding.
std::int64_t parameter_elements(const Group& group, Range range) {
  auto placement = std::ranges::upper_bound(group.placements, range.begin, {},
                                            [](const Placement& place) { return place.elements.end; });
  std::int64_t elements = 0;
  for (; placement != group.placements.end() && placement->elements.begin < range.end; ++placement) {
    elements += overlap(placement->elements, range).size();
  }
  return elements;
}

void add_ownership(const StagePlan& stage, bool first_stage, DType dtype, std::span<RankPrediction> replicas) {
  const int moments = (stage.residents.first_moment ? 1 : 0) + (stage.residents.second_moment ? 1 : 0);
  for (const BucketId id : stage.layout.buckets.ids()) {
    const Bucket& bucket = stage.layout.buckets[id];
    const Group& group = stage.layout.groups[bucket.group];
    const std::int64_t saved_bytes = group.trainable ? (1 + moments) * size_of(DType::f32) : size_of(dtype);
    for (int replica = 0; replica < std::ssize(replicas); ++replica) {
      replicas[replica].owned_elements += parameter_elements(group, stage.layout.owned(id, replica));
      if (group.shared && !first_stage) continue;
      replicas[replica].host_bytes += parameter_elements(group, bucket.part(replica)) * saved_bytes;
    }
  }
}

/// Over a step, the bytes that each element of a bucket takes in each kind of collective.
struct BucketTraffic {
  std::int64_t gathered = 0;
  std::int64_t reduced = 0;
  std::int64_t shared = 0;
};

struct Traffic {
  Table<BucketId, BucketTraffic> buckets;
  std::int64_t message_bytes = 0;
  std::int64_t collectives = 0;
};

Traffic count_traffic(const StagePlan& stage) {
  const auto width = [&](BufferId id) { return size_of(stage.buffers[id].dtype); };
  Traffic traffic{.buckets = Table<BucketId, BucketTraffic>(stage.layout.buckets.size())};
  for (const Instruction& instruction : stage.train.instructions) {
    if (const auto* gather = std::get_if<Gather>(&instruction)) {
      traffic.buckets[gather->bucket].gathered += width(gather->into);
      ++traffic.collectives;
    } else if (const auto* reduce = std::get_if<Reduce>(&instruction)) {
      traffic.buckets[reduce->bucket].reduced += width(reduce->data.buffer);
      ++traffic.collectives;
    } else if (const auto* sum = std::get_if<SumShared>(&instruction)) {
      traffic.buckets[sum->bucket].shared += width(shard_of(stage, sum->bucket, 0).gradient.buffer);
      ++traffic.collectives;
    } else if (const auto* exchange = std::get_if<Exchange>(&instruction)) {
      for (const Message& sent : exchange->sends) {
        traffic.message_bytes += stage.buffers[sent.buffer].elements * width(sent.buffer);
      }
    }
  }
  return traffic;
}

/// A replica sends its part to each of the others in a gather, and their parts to them in a reduce-scatter.
/// An all-reduce is one of each.
void add_traffic(const StagePlan& stage, const Mesh& mesh, std::span<RankPrediction> replicas) {
  const Traffic traffic = count_traffic(stage);
  for (RankPrediction& rank : replicas) {
    rank.bytes_sent_per_step = traffic.message_bytes;
    rank.collectives_per_step = traffic.collectives + (mesh.world_size() > 1 ? 1 : 0);
  }
  for (const BucketId id : stage.layout.buckets.ids()) {
    const Bucket& bucket = stage.layout.buckets[id];
    const BucketTraffic& bytes = traffic.buckets[id];
    const std::int64_t spread = bytes.gathered + (stage.layout.zero_stage == 0 ? bytes.reduced : 0);
    for (int replica = 0; replica < mesh.replicas; ++replica) {
      const std::int64_t part = bucket.part(replica).size();
      replicas[replica].bytes_sent_per_step += (spread * part * (mesh.replicas - 1)) +
                                               (bytes.reduced * (bucket.whole().size() - part)) +
                                               (bytes.shared * stage.layout.owned(id, replica).size());
    }
  }
}

}  // namespace

Prediction predict(const Plan& plan, const Config& config, const ModelProfile& model, bool cuda) {
  const std::int64_t tokens = config.batch.micro_size * config.data.sequence_length * plan.micro_batches;
  const std::int64_t fixed_bytes =
      model.constant_bytes + (tokens * batch_bytes_per_token) + (cuda ? cuda_workspace_bytes : 0);
  Prediction prediction{.bubble_fraction = bubble_fraction(plan)};
  for (int rank = 0; rank < plan.mesh.world_size(); ++rank) {
    prediction.ranks.push_back({.rank = rank, .stage = plan.mesh.stage_of(rank)});
  }
  for (int stage = 0; stage < plan.mesh.stages; ++stage) {
    const auto replicas = std::span(prediction.ranks).subspan(plan.mesh.rank_of(stage, 0), plan.mesh.replicas);
    add_memory(plan.stages[stage], model, fixed_bytes, replicas);
    if (cuda) add_gpu_overhead(plan.stages[stage], plan.mesh, config, model, replicas);
    add_ownership(plan.stages[stage], stage == 0, model.dtype, replicas);
    add_traffic(plan.stages[stage], plan.mesh, replicas);
  }
  return prediction;
}

double bubble_fraction(const Plan& plan) {
  if (plan.mesh.stages == 1) return 0;
  double busy = 0;
  double length = 0;
  for (const TimedTask& task : plan.timeline) {
    busy += task.end - task.start;
    length = std::max(length, task.end);
  }
  return 1 - (busy / (length * plan.mesh.stages));
}

}  // namespace zt
