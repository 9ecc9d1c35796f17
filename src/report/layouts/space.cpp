#include "report/layouts/space.hpp"

#include <algorithm>
#include <set>

#include "config/load.hpp"
#include "config/schema.hpp"
#include "graph/compile.hpp"
#include "graph/spreading.hpp"

namespace zt::layouts {
namespace {

/// From the cheapest to the leanest.
constexpr auto offloadings = std::to_array<Offloading>({{},
                                                        {.activations = Tier::host},
                                                        {.optimizer = Tier::host},
                                                        {.optimizer = Tier::host, .activations = Tier::host},
                                                        {Tier::host, Tier::host},
                                                        {Tier::host, Tier::host, Tier::host},
                                                        {.optimizer = Tier::disk},
                                                        {Tier::disk, Tier::host, Tier::host}});

template <class Number>
std::vector<Number> divisors_of(Number number) {
  std::set<Number> found;
  for (Number low = 1; low * low <= number; ++low) {
    if (number % low == 0) found.insert({low, number / low});
  }
  return {found.begin(), found.end()};
}

/// With only its last blocks, which is quicker to compile; or whole, if any value skips a block.
Model sample_of(Model model) {
  constexpr std::ptrdiff_t kept = 12;  // Kinds of block take turns in periods that divide it.
  const auto is_plain = [](const Unit& unit) { return unit.graph.ports.size() == 2; };
  if (std::ssize(model.units) <= kept + 2 || !std::ranges::all_of(model.units, is_plain)) return model;
  model.units.erase(model.units.begin() + 1, model.units.end() - kept - 1);
  for (std::ptrdiff_t edge = 0; edge <= kept; ++edge)
    model.units.at(edge).graph.ports[1].edge = model.units.at(edge + 1).graph.ports[0].edge = EdgeId(edge);
  return model;
}

}  // namespace

Space::Space(const LayoutQuestion& question, std::function<void(const Sketched&)> receive)
    : question_(question),
      config_(question.config),
      receive_(std::move(receive)),
      sample_(sample_of(*question.model)),
      own_(candidate_of(config_)),
      speeds_(question.hardware, config_),
      per_node_(config_.launch.nproc_per_node),
      offloads_(question.options.may_offload && question.hardware.cuda) {}

void Space::widen() {
  offloads_ = question_.options.may_offload;
  for (std::optional<std::int64_t>* limit : {&question_.limits.device_bytes, &question_.limits.node_bytes}) {
    if (*limit) **limit += **limit / 4;
  }
}

std::vector<RowRanks> Space::row_splits() const {
  std::vector<RowRanks> splits{{}};
  if (config_.compile == CompileMode::off) return splits;
  const int world = question_.world_size;
  const std::vector<Divisibility> needs = divisibilities_of(*question_.model);
  for (const int tensor : divisors_of(world)) {
    if (per_node_ % tensor != 0 && tensor != own_.parallel.tensor) continue;
    for (const int context : divisors_of(world / tensor)) {
      for (const int expert : divisors_of(sample_.routed_layers > 0 ? world / tensor : 1)) {
        const RowRanks ranks{context, tensor, expert};
        if (ranks.size() * expert > 1 && config_.data.sequence_length % ranks.size() == 0 &&
            std::ranges::all_of(needs, [&](const Divisibility& need) { return need.allows(ranks); }))
          splits.push_back(ranks);
      }
    }
  }
  return splits;
}

double Space::least_seconds(const RowRanks& parallel) {
  const Candidate plainest{.parallel = parallel, .micro_size = 2};
  const Outline& two = compiled_outline(plainest);
  const double rows = static_cast<double>(config_.batch.global_size) * parallel.size() / question_.world_size;
  double seconds = two.embedding.seconds + (two.blocks * two.block.seconds) + two.head.seconds;
  if (rows > 2) {
    const Outline& one = compiled_outline({.parallel = parallel});
    seconds = 2 * (seconds - one.embedding.seconds - (one.blocks * one.block.seconds) - one.head.seconds);
  }
  return seconds * rows / 2;
}

void Space::sketch_all_with(const RowRanks& parallel) {
  Candidate candidate{.parallel = parallel};
  const int blocks = static_cast<int>(question_.model->units.size()) - 2;
  const int ranks = question_.world_size / candidate.parallel.size();
  for (const int stages : divisors_of(ranks)) {
    if (stages > std::min(blocks, most_pipeline_stages) || config_.batch.global_size % (ranks / stages) != 0) continue;
    candidate.stages = stages;
    std::set<std::pair<Schedule, int>> schedules{{Schedule::one_f_one_b, 1}};
    if (stages > 1) {
      schedules.insert({{own_.schedule, own_.chunks},
                        {Schedule::interleaved, 2},
                        {Schedule::interleaved, 4},
                        {Schedule::interleaved, 8}});
      if (config_.compile != CompileMode::off) schedules.emplace(Schedule::zero_bubble, 1);
    }
    for (const auto& [schedule, chunks] : schedules) {
      candidate.schedule = schedule;
      candidate.chunks = chunks;
      if (stages * chunks <= blocks && (chunks > 1) == (schedule == Schedule::interleaved))
        sketch_shardings(candidate, ranks / stages);
    }
  }
}

void Space::sketch_shardings(Candidate candidate, int data_ranks) {
  for (const int shards : divisors_of(data_ranks)) {
    const int owners = shards * candidate.parallel.context;
    const bool fills_nodes = owners > 1 && shards * candidate.parallel.size() % per_node_ == 0;
    if (owners % candidate.parallel.expert != 0 || (shards < data_ranks && !fills_nodes && shards != own_.shard_size))
      continue;
    candidate.shard_size = shards < data_ranks || shards == own_.shard_size ? shards : 0;
    const StateTeams teams = teams_in(mesh_of(candidate, question_.world_size), per_node_);
    const bool wants_larger = question_.hardware.cuda && teams.owners.front().on_node < owners &&
                              bucket_size_for(owners) >= 2 * own_.bucket_size;
    candidate.bucket_size = wants_larger ? bucket_size_for(owners) : own_.bucket_size;
    for (const int zero_stage : {0, 1, 2, 3}) {
      candidate.zero_stage = zero_stage;
      if (zero_stage == 0 ? shards == data_ranks && (owners > 1 || own_.zero_stage == 0)
                          : owners > 1 || zero_stage == own_.zero_stage)
        sketch_batches(candidate, teams, config_.batch.global_size / data_ranks);
    }
  }
}

void Space::sketch_batches(Candidate candidate, const StateTeams& teams, std::int64_t rows) {
  for (const std::int64_t micro_size : divisors_of(rows)) {
    candidate.micro_size = micro_size;
    candidate.micro_batches = rows / micro_size;
    if (candidate.micro_batches > most_micro_batches ||
        micro_size * config_.data.sequence_length > schema::most_micro_batch_tokens)
      continue;
    for (const auto mode : {CheckpointingMode::none, CheckpointingMode::selective, CheckpointingMode::full}) {
      candidate.checkpointing = mode;
      if (mode != CheckpointingMode::selective || config_.compile != CompileMode::off)
        sketch_offloadings(candidate, teams);
    }
  }
}

int Space::stage_to_name(Candidate candidate) const {
  const int in_effect = stage_in_effect(candidate);
  candidate.zero_stage = own_.zero_stage;
  return stage_in_effect(candidate) == in_effect ? own_.zero_stage : in_effect;
}

void Space::sketch_offloadings(Candidate candidate, const StateTeams& teams) {
  const Outline outline = outline_at_size(candidate);
  bool is_roomy = false;
  for (const Offloading& offloading : offloadings) {
    candidate.offloading = offloading;
    if (offloading != own_.offloading && (is_roomy || (offloading != Offloading{} && !offloads_))) continue;
    if (candidate.zero_stage != stage_to_name(candidate)) continue;
    const Sketch sketch(question_, speeds_, outline, teams, candidate);
    const auto bytes = static_cast<std::int64_t>(sketch.device_bytes());
    least_bytes_ = std::min(least_bytes_.value_or(bytes), bytes);
    const std::optional<std::vector<int>> blocks = sketch.deal();
    if (!blocks) continue;
    receive_({candidate, sketch.seconds(*blocks), bytes,
              outline.instructions * static_cast<double>(candidate.micro_batches)});
    is_roomy = is_roomy || 2 * bytes < question_.limits.device_bytes.value_or(0);
  }
}

const Outline& Space::compiled_outline(const Candidate& of) {
  const bool splits = of.schedule == Schedule::zero_bubble;
  const auto key =
      std::tuple(of.parallel.tensor, of.parallel.context, of.parallel.expert, of.checkpointing, splits, of.micro_size);
  if (!outlines_.contains(key)) {
    const Candidate plain{.parallel = of.parallel,
                          .stages = splits ? 2 : 1,
                          .schedule = of.schedule,
                          .micro_size = of.micro_size,
                          .checkpointing = of.checkpointing};
    const Mesh mesh = mesh_of({.parallel = of.parallel}, question_.world_size);
    const ModelProfile model = profile_under(question_, sample_, with_candidate(config_, plain));
    outlines_.emplace(key,
                      outline_of(model, static_cast<int>(question_.model->units.size()) - 2, speeds_, mesh, per_node_));
  }
  return outlines_.at(key);
}

Outline Space::outline_at_size(Candidate candidate) {
  const std::int64_t rows = std::exchange(candidate.micro_size, 1);
  const Outline& one = compiled_outline(candidate);
  candidate.micro_size = 2;
  return rows == 1 ? one : outline_for(rows, one, compiled_outline(candidate));
}

Sketch Space::sketch_of(const Candidate& candidate) {
  return {question_, speeds_, outline_at_size(candidate), teams_in(mesh_of(candidate, question_.world_size), per_node_),
          candidate};
}

ModelProfile profile_under(const LayoutQuestion& question, const Model& model, const Config& config) {
  return compile(model, question.compile_options(config)).profile;
}

}  // namespace zt::layouts
