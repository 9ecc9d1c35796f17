#include "report/layouts/sketch.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace zt::layouts {
namespace {

constexpr double unlimited = std::numeric_limits<double>::infinity();
/// Not all of the memory that a sketch adds up is in use at one moment.
constexpr double hope = 0.96;
constexpr std::array training_phases{Phase::forward, Phase::backward, Phase::backward_weights};

/// a + factor x b
UnitOutline plus(UnitOutline a, double factor, const UnitOutline& b) {
  for (const auto field : {&UnitOutline::seconds, &UnitOutline::forward_seconds, &UnitOutline::held_bytes,
                           &UnitOutline::deferred_bytes, &UnitOutline::passing_bytes})
    a.*field += factor * b.*field;
  for (const std::size_t kind : {0, 1}) {
    a.trainable.at(kind) += factor * b.trainable.at(kind);
    a.frozen.at(kind) += factor * b.frozen.at(kind);
  }
  return a;
}

void add_parameter(UnitOutline& unit, const Parameter& parameter) {
  (parameter.trainable ? unit.trainable : unit.frozen).at(parameter.cut_by.has(Axis::expert) ? 1 : 0) +=
      static_cast<double>(parameter.elements());
}

UnitOutline activations_of(const UnitProfile& unit, const Speeds& speeds, const Mesh& mesh, int ranks_per_node) {
  const auto written = [&](Phase phase, Region region) {
    return static_cast<double>(unit.phases[phase].written_bytes[region]);
  };
  UnitOutline outline;
  if (unit.phases[Phase::backward].runs) {
    outline.held_bytes = written(Phase::forward, Region::saved) + written(Phase::forward, Region::kept) +
                         written(Phase::forward, Region::output) + static_cast<double>(unit.autograd_bytes);
    outline.deferred_bytes = written(Phase::forward, Region::kept) + written(Phase::backward, Region::deferred);
  }
  for (const Phase phase : training_phases) {
    const PhaseProfile& profile = unit.phases[phase];
    outline.passing_bytes = std::max(
        outline.passing_bytes, written(phase, Region::scratch) + written(phase, Region::deferred) +
                                   written(phase, Region::input_gradient) + static_cast<double>(profile.library_bytes));
    for (const std::vector<Work>& span : profile.spans) outline.seconds += speeds.compute(span);
    for (const Redistribution& transfer : profile.redistributions) {
      outline.seconds +=
          speeds.redistribute(transfer.kind, shape_of(mesh, transfer.axes, 0, ranks_per_node),
                              static_cast<double>(std::max(transfer.from.bytes.size(), transfer.into.bytes.size())));
    }
    if (phase == Phase::forward) outline.forward_seconds = outline.seconds;
  }
  return outline;
}

/// What a unit's parameters add to its outline under one candidate.
struct UnitCosts {
  double device_bytes = 0;
  double host_bytes = 0;
  double travelling_bytes = 0;  ///< On the device only around its own passes.
  double pace_seconds = 0;
  double once_seconds = 0;
};

class Costing {
 public:
  Costing(const Config& config, const Speeds& speeds, const StateTeams& teams, const Candidate& candidate)
      : config_(config), speeds_(speeds), teams_(teams), candidate_(candidate), away_(candidate.offloading) {
    const OptimizerConfig& optimizer = config.optimizer;
    int moments = optimizer.type == OptimizerType::adamw ? 2 : 1;
    if (optimizer.type == OptimizerType::sgd && optimizer.momentum == 0) moments = 0;
    state_width_ = static_cast<double>(size_of(DType::f32) + (moments * size_of(optimizer.state_dtype)));
  }

  /// The embedding and the head read their weights in one pass alone.
  [[nodiscard]] UnitCosts of(const UnitOutline& unit, bool is_block = false) const {
    UnitCosts costs;
    Traffic traffic;
    for (const std::size_t kind : {0, 1}) {
      const double trainable = unit.trainable.at(kind);
      const double all = trainable + unit.frozen.at(kind);
      add_memory(costs, trainable, all, teams_.owners.at(kind).ranks);
      add_time(costs, traffic, trainable, all, teams_.owners.at(kind));
    }
    const double activations = away_.activations != Tier::device ? speeds_.move(unit.held_bytes) : 0;
    if (activations > 0) costs.travelling_bytes += unit.held_bytes;
    const double toll = speeds_.transfer_toll();
    // A unit's own transfers queue behind the others, which thus hide only what comes before its first. Where the
    // linear layers are cut, that is a norm.
    const auto [context, tensor, expert] = candidate_.parallel;
    double held_up = 0;
    if (context * expert > 1) held_up = candidate_.checkpointing == CheckpointingMode::full ? 0.8 : 0.3;
    if (tensor > 1) held_up = 0.95;
    const auto beside = [&](double seconds, double wire, double link) {
      return std::max({seconds + (toll * wire) + (speeds_.move_toll() * link), wire + (held_up * seconds), link});
    };
    const double forward = is_block ? unit.forward_seconds : 0;
    costs.pace_seconds = beside(unit.seconds - forward, traffic.gather_seconds + traffic.reduce_seconds,
                                traffic.fetch_seconds + activations + traffic.deposit_seconds);
    if (is_block)
      costs.pace_seconds += beside(forward, traffic.gather_seconds, std::max(traffic.fetch_seconds, activations));
    // The last backward pass hides what it can.
    costs.once_seconds +=
        std::max(toll * traffic.last_seconds, traffic.last_seconds - ((1 - held_up) * 2 * unit.seconds / 3));
    return costs;
  }

 private:
  struct Traffic {
    double gather_seconds = 0, fetch_seconds = 0;    ///< Of weights for each pass: on the wire, and from the host.
    double reduce_seconds = 0, deposit_seconds = 0;  ///< Likewise of each micro-batch's gradients.
    double last_seconds = 0;                         ///< On the wire, in the last micro-batch alone.
  };

  static double width(DType dtype) { return static_cast<double>(size_of(dtype)); }
  [[nodiscard]] double weight_width() const { return width(config_.precision.dtype); }
  [[nodiscard]] double gradient_width() const { return config_.precision.main_grad ? 4 : weight_width(); }
  [[nodiscard]] bool weights_by_unit(int owners) const {
    return (candidate_.zero_stage == 3 && owners > 1) || away_.weights != Tier::device;
  }
  [[nodiscard]] bool gradients_by_unit(int owners) const {
    return (candidate_.zero_stage >= 2 && owners > 1) || away_.optimizer != Tier::device;
  }
  [[nodiscard]] double parts(int owners) const { return candidate_.zero_stage > 0 ? owners : 1; }

  void add_memory(UnitCosts& costs, double trainable, double all, int owners) const {
    const auto keep = [&](Tier tier, double bytes, bool by_unit, int passing_copies) {
      (tier == Tier::device ? costs.device_bytes : costs.host_bytes) += by_unit ? bytes / parts(owners) : bytes;
      if (by_unit) costs.travelling_bytes += passing_copies * bytes;
    };
    keep(away_.weights, all * weight_width(), weights_by_unit(owners), 1);
    keep(away_.optimizer, trainable * gradient_width(), gradients_by_unit(owners), 1);
    const bool is_own_master = config_.precision.dtype == DType::f32 && away_.weights == away_.optimizer;
    if (away_.optimizer != Tier::disk)
      keep(away_.optimizer, trainable * (state_width_ - (is_own_master ? 4 : 0)), true, 0);
    // A save's snapshot.
    if (away_.optimizer == Tier::device) costs.host_bytes += trainable * state_width_ / (owners * teams_.copies.ranks);
  }

  void add_time(UnitCosts& costs, Traffic& traffic, double trainable, double all, TeamShape owners) const {
    const auto in_buckets = [&](auto collective, TeamShape team, double elements, double element_bytes) {
      if (team.ranks == 1 || elements == 0) return 0.0;
      const double buckets = std::max(1.0, elements / static_cast<double>(candidate_.bucket_size));
      return buckets * (speeds_.*collective)(team, elements * element_bytes / buckets);
    };
    const double wire_width = width(config_.precision.reduce_dtype);
    const double own = trainable / parts(owners.ranks);
    const bool is_cut = candidate_.zero_stage > 0;
    if (!is_cut) traffic.last_seconds += in_buckets(&Speeds::all_reduce, owners, trainable, wire_width);
    traffic.last_seconds += in_buckets(&Speeds::all_reduce, teams_.copies, own, wire_width);
    if (is_cut) {
      (gradients_by_unit(owners.ranks) ? traffic.reduce_seconds : traffic.last_seconds) +=
          in_buckets(&Speeds::ring, owners, trainable, wire_width);
      if (weights_by_unit(owners.ranks)) {
        traffic.gather_seconds += in_buckets(&Speeds::ring, owners, all, weight_width());
      } else {
        costs.once_seconds += in_buckets(&Speeds::ring, owners, trainable, weight_width());
      }
    }
    if (away_.weights != Tier::device)
      traffic.fetch_seconds += speeds_.move(all / parts(owners.ranks) * weight_width());
    if (own == 0) return;
    if (away_.optimizer != Tier::device) {
      const double there_and_back = 2 - (1.0 / static_cast<double>(candidate_.micro_batches));
      traffic.deposit_seconds += speeds_.move(there_and_back * own * gradient_width());
    }
    costs.once_seconds += speeds_.update(own, {away_.optimizer, away_.weights, state_width_, 2 * gradient_width()});
  }

  const Config& config_;
  const Speeds& speeds_;
  const StateTeams& teams_;
  const Candidate& candidate_;
  Offloading away_;
  double state_width_;
};

/// What a stage holds of a unit's activations at its fullest, by the schedule.
double activation_bytes(const UnitOutline& unit, const Candidate& candidate, int stage) {
  const auto batches = static_cast<double>(candidate.micro_batches);
  const int later = candidate.stages - 1 - stage;
  double in_flight = candidate.schedule == Schedule::gpipe ? batches : std::min<double>(batches, later + 1);
  if (candidate.chunks > 1) {
    const double round = std::ceil(batches / std::max(1.0, std::floor(batches / candidate.stages)));
    in_flight = std::min(batches, ((2 * later) + 1 + ((candidate.chunks - 1) * round)) / candidate.chunks);
  }
  if (candidate.schedule != Schedule::zero_bubble || stage == 0) return in_flight * unit.held_bytes;
  const double put_off = std::min<double>(stage, batches - in_flight) * unit.deferred_bytes;
  return std::max(put_off + ((in_flight - 1) * unit.held_bytes) + std::max(unit.held_bytes, unit.deferred_bytes),
                  std::min<double>(stage + 1, batches) * unit.deferred_bytes);
}

}  // namespace

Outline outline_of(const ModelProfile& model, int blocks, const Speeds& speeds, const Mesh& mesh, int ranks_per_node) {
  Outline outline{.blocks = blocks, .edge_bytes = static_cast<double>(model.edges.front().bytes)};
  const auto sampled = static_cast<double>(model.units.size() - 2);
  for (const UnitProfile& unit : model.units) {
    UnitOutline own = activations_of(unit, speeds, mesh, ranks_per_node);
    UnitOutline untied = own;
    for (const ParamId id : unit.parameters) {
      add_parameter(own, model.parameters[id]);
      if (std::ranges::count(model.units.front().parameters, id) == 0) add_parameter(untied, model.parameters[id]);
    }
    for (const Phase phase : training_phases)
      outline.instructions += 3 * blocks / sampled * static_cast<double>(unit.phases[phase].spans.size());
    if (&unit == &model.units.front()) {
      outline.embedding = own;
    } else if (&unit == &model.units.back()) {
      outline.head = own;
      outline.untied_head = untied;
    } else {
      outline.block = plus(outline.block, 1 / sampled, own);
    }
  }
  return outline;
}

Outline outline_for(std::int64_t rows, const Outline& one, const Outline& two) {
  Outline outline = one;
  const auto more = static_cast<double>(rows - 1);
  for (const auto unit : {&Outline::embedding, &Outline::block, &Outline::head, &Outline::untied_head})
    outline.*unit = plus(one.*unit, more, plus(two.*unit, -1, one.*unit));
  // The head works in chunks.
  if (rows > 1) outline.head.passing_bytes = outline.untied_head.passing_bytes = two.head.passing_bytes;
  outline.edge_bytes *= static_cast<double>(rows);
  return outline;
}

Mesh mesh_of(const Candidate& candidate, int world_size) {
  const RowRanks& parallel = candidate.parallel;
  const int data_ranks = world_size / candidate.stages / parallel.size();
  const int shards = candidate.shard_size > 0 ? candidate.shard_size : data_ranks;
  return {{candidate.stages, data_ranks / shards, shards, parallel.context, parallel.tensor}, parallel.expert};
}

StateTeams teams_in(const Mesh& mesh, int ranks_per_node) {
  const auto shape = [&](Axes axes) { return shape_of(mesh, axes, 0, ranks_per_node); };
  StateTeams teams{
      .owners = {shape({Axis::shard, Axis::context}), shape({Axis::expert_shard})},
      .copies = shape({Axis::replica}),
      .pipeline_crosses_nodes = 2 * mesh.stage_ranks() > ranks_per_node && mesh.world_size() > ranks_per_node};
  for (const int ranks : {mesh.stages(), teams.copies.ranks, teams.owners.front().ranks, mesh.size({Axis::tensor})})
    teams.nccl_groups += ranks > 1 && ranks < mesh.world_size() ? 1 : 0;
  teams.nccl_groups += mesh.world_size() > 1 ? 1 : 0;
  return teams;
}

Sketch::Sketch(const LayoutQuestion& question, const Speeds& speeds, const Outline& outline, const StateTeams& teams,
               const Candidate& candidate)
    : candidate_(candidate),
      blocks_(outline.blocks),
      device_limit_(question.limits.device_bytes ? static_cast<double>(*question.limits.device_bytes) : unlimited),
      host_limit_(question.limits.node_bytes
                      ? static_cast<double>(*question.limits.node_bytes) / question.config.launch.nproc_per_node
                      : unlimited),
      shares_memory_(!question.hardware.cuda),
      message_seconds_(candidate.stages > 1 ? speeds.message(teams.pipeline_crosses_nodes, outline.edge_bytes) : 0),
      stages_(candidate.stages) {
  const Costing costing(question.config, speeds, teams, candidate);
  const UnitOutline& head = candidate.stages > 1 ? outline.head : outline.untied_head;
  const UnitCosts block = costing.of(outline.block, true);
  const std::int64_t tokens = candidate.micro_size * candidate.micro_batches * question.config.data.sequence_length;
  const auto overhead = static_cast<double>((tokens * batch_bytes_per_token) +
                                            (shares_memory_ ? 0 : gpu_overhead_bytes(teams.nccl_groups)));
  const bool moves_activations = candidate.offloading.activations != Tier::device;
  for (int index = 0; index < candidate.stages; ++index) {
    Stage& stage = stages_[index];
    double passing_bytes = 0;
    const auto add = [&](double ByBlocks::* term, const UnitOutline& unit, const UnitCosts& costs) {
      stage.device_bytes.*term += costs.device_bytes;
      stage.host_bytes.*term += costs.host_bytes;
      (moves_activations ? stage.host_bytes : stage.device_bytes).*term += activation_bytes(unit, candidate, index);
      stage.pace_seconds.*term += costs.pace_seconds;
      stage.once_seconds.*term += costs.once_seconds;
      passing_bytes = std::max(passing_bytes, unit.passing_bytes + costs.travelling_bytes);
    };
    add(&ByBlocks::each, outline.block, block);
    if (index == 0) add(&ByBlocks::fixed, outline.embedding, costing.of(outline.embedding));
    if (index == candidate.stages - 1) add(&ByBlocks::fixed, head, costing.of(head));
    // A neighbour's are on their way meanwhile.
    if (question.config.zero.overlap_comm && question.config.zero.prefetch_units > 0 && blocks_ > candidate.stages)
      passing_bytes += block.travelling_bytes;
    stage.device_bytes = {(hope * (stage.device_bytes.fixed + passing_bytes)) + overhead,
                          std::max(hope * stage.device_bytes.each, 1.0)};
    stage.pace_seconds.fixed += 2 * candidate.chunks * speeds.transfer_toll() * message_seconds_;
  }
}

int Sketch::room_on(const Stage& stage) const {
  const auto within = [&](const ByBlocks& bytes, double limit) {
    return std::clamp<double>(std::floor((limit - bytes.fixed) / std::max(bytes.each, 1.0)), -1, blocks_);
  };
  ByBlocks host = stage.host_bytes;
  if (shares_memory_) host = {host.fixed + stage.device_bytes.fixed, host.each + stage.device_bytes.each};
  return static_cast<int>(std::min(within(stage.device_bytes, device_limit_), within(host, host_limit_)));
}

std::optional<std::vector<int>> Sketch::deal() const {
  const int stages = candidate_.stages;
  std::vector<int> blocks(stages);
  std::vector<int> room(stages);
  for (int stage = 0; stage < stages; ++stage) {
    // The embedding or the head may have a chunk to itself.
    blocks[stage] = candidate_.chunks - (stage == 0 || stage == stages - 1 ? 1 : 0);
    room[stage] = room_on(stages_[stage]);
    if (room[stage] < blocks[stage]) return std::nullopt;
  }
  if (std::reduce(room.begin(), room.end()) < blocks_) return std::nullopt;
  for (int left = blocks_ - std::reduce(blocks.begin(), blocks.end()); left > 0; --left) {
    // Of equal stages, a later one holds fewer micro-batches.
    int quickest = 0;
    double least = unlimited;
    for (int stage = 0; stage < stages; ++stage) {
      const double pace = stages_[stage].pace_seconds.at(blocks[stage] + 1);
      if (blocks[stage] == room[stage] || pace > least) continue;
      quickest = stage;
      least = pace;
    }
    ++blocks[quickest];
  }
  return blocks;
}

bool Sketch::has_room_for(const std::vector<int>& blocks) const {
  return std::ranges::equal(stages_, blocks, [&](const Stage& stage, int count) { return count <= room_on(stage); });
}

double Sketch::seconds(const std::vector<int>& blocks) const {
  const auto batches = static_cast<double>(candidate_.micro_batches);
  // Until the first micro-batch has come to a stage, and after the last has left it.
  const double share_of_earlier = (candidate_.schedule == Schedule::zero_bubble ? 1.0 / 3 : 1.0) / candidate_.chunks;
  double earlier = 0;
  double busy = 0;
  double once = 0;
  for (std::size_t stage = 0; stage < stages_.size(); ++stage) {
    const double pace = stages_[stage].pace_seconds.at(blocks[stage]);
    busy = std::max(busy, (share_of_earlier * earlier) + (batches * pace));
    once = std::max(once, stages_[stage].once_seconds.at(blocks[stage]));
    earlier += pace;
  }
  const double one_trip = earlier * (candidate_.schedule == Schedule::zero_bubble ? 2.0 / 3 : 1.0);
  return std::max(busy, one_trip) + once + (2 * (candidate_.stages - 1) * message_seconds_);
}

double Sketch::device_bytes() const {
  double fixed = 0;
  double each = 0;
  for (const Stage& stage : stages_) {
    fixed += stage.device_bytes.fixed / stage.device_bytes.each;
    each += 1 / stage.device_bytes.each;
  }
  return (blocks_ + fixed) / each;
}

void Sketch::correct(int stage, int blocks, double device_bytes) {
  ByBlocks& bytes = stages_[stage].device_bytes;
  bytes.fixed += device_bytes - bytes.at(blocks);
}

}  // namespace zt::layouts
