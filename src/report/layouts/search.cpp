// Best first: candidates wait in the order of their sketches, and each in turn is planned and simulated, until none
// that is left could make the list. The effort is counted and not timed, so the answer is the same on any machine.

#include "report/layouts/search.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <queue>
#include <set>

#include "config/load.hpp"
#include "config/schema.hpp"
#include "graph/compile.hpp"
#include "graph/spreading.hpp"
#include "plan/partition.hpp"
#include "report/layouts/sketch.hpp"

namespace zt {
namespace layouts {
namespace {

/// What the search may spend, in all and on one family, where an instruction to plan counts 1. That is about a
/// microsecond. Until something fits, it may take more.
constexpr double most_effort = 1e7;
constexpr double effort_for_family = most_effort / 16;
constexpr double patience = 2;

double effort_of(const ModelProfile& model) { return 200 * static_cast<double>(model.units.size()); }

/// With the packing of the arena, and the prediction for each rank.
double effort_of(const Plan& plan, const ModelProfile& model) {
  double sum = 1e4 + effort_of(model);
  for (const StagePlan& stage : plan.stages) {
    sum +=
        static_cast<double>(stage.train.instructions.size() + (10 * std::min<std::size_t>(stage.buffers.size(), 3000)) +
                            (stage.layout.buckets.size() * plan.mesh.stage_ranks() / 4));
  }
  return sum;
}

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

/// What is offloaded is cut as by a higher stage.
int stage_in_effect(const Candidate& candidate) {
  if (candidate.zero_stage == 0) return 0;
  if (candidate.offloading.optimizer == Tier::device) return candidate.zero_stage;
  return candidate.offloading.weights == Tier::device ? std::max(candidate.zero_stage, 2) : 3;
}

/// Layouts that are too much alike to list more than one of.
using Family = std::array<std::int64_t, 5>;

/// Layouts of which the sketches are about equally far off.
using Kind = std::tuple<Offloading, CheckpointingMode, Schedule, std::array<bool, 5>>;

Kind kind_of(const Candidate& of) {
  const auto [context, tensor, expert] = of.parallel;
  return {of.offloading,
          of.checkpointing,
          of.schedule,
          {of.stages > 1, context > 1, tensor > 1, expert > 1, stage_in_effect(of) > 1}};
}

struct Entry {
  double score = 0;
  Candidate candidate;
  double effort = 0;            ///< That its plan would take, roughly.
  double bias = 1;              ///< That it was last queued with.
  bool stands_for_all = false;  ///< For all with its [parallel], which have not been sketched yet.

  /// One that would take much of the effort has to promise more.
  [[nodiscard]] double turn() const { return score * bias * (1 + (effort / most_effort)); }
  bool operator<(const Entry& other) const { return turn() > other.turn(); }
};

struct Found {
  double score = 0;
  FittingLayout layout;
};

class Search {
 public:
  explicit Search(const LayoutQuestion& question)
      : question_(question),
        config_(question.config),
        sample_(sample_of(*question.model)),
        own_(candidate_of(config_)),
        speeds_(question.hardware, config_),
        per_node_(config_.launch.nproc_per_node) {}

  LayoutAnswer run() {
    for (const RowRanks& parallel : row_splits()) unless_refused([&] { offer_all_with(parallel); });
    if (!config_.batch.is_open()) unless_refused([&] { plan(config_); });
    while (!queue_.empty() && spent_ < allowance(most_effort, !found_.empty())) {
      Entry entry = queue_.top();
      queue_.pop();
      if (entry.score >= score_to_beat_) continue;
      if (entry.stands_for_all) {
        unless_refused([&] { sketch_pipelines(entry.candidate); });
      } else if (bias_of(entry.candidate) > entry.bias) {
        entry.bias = bias_of(entry.candidate);
        queue_.push(entry);
      } else {
        unless_refused([&] { try_out(entry); });
      }
    }
    // Sketches are hopeful, so the effort can all go to layouts that nearly fit.
    if (found_.empty() && leanest_) unless_refused([&] { try_out(*leanest_); });
    LayoutAnswer answer{.least_device_bytes = least_bytes_};
    for (const Found* found : ranking()) answer.layouts.push_back(found->layout);
    return answer;
  }

 private:
  static void unless_refused(const auto& work) {
    try {
      work();
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): a layout that cannot be planned is left out
    }
  }
  static double allowance(double usual, bool has_found) { return has_found ? usual : patience * usual; }

  [[nodiscard]] double score_of(double seconds, const Candidate& candidate, double more_changes = 0) const {
    return seconds * (1 + (question_.options.cost_of_change * (count_changes(own_, candidate) + more_changes)));
  }

  /// The least that the simulator has yet added to a sketch of its kind, as a factor. Pipelines never mesh as
  /// well as a sketch has it.
  [[nodiscard]] double bias_of(const Candidate& candidate) const {
    const auto found = biases_.find(kind_of(candidate));
    if (found != biases_.end()) return found->second;
    return candidate.stages > 1 ? 1.03 : 1;
  }

  [[nodiscard]] Family family_of(const Candidate& of) const {
    if (question_.world_size == 1) return {of.micro_size, static_cast<std::int64_t>(of.checkpointing)};
    return {of.parallel.tensor, of.parallel.context, of.parallel.expert, of.stages, stage_in_effect(of)};
  }

  [[nodiscard]] std::vector<const Found*> ranking() const {
    std::vector<const Found*> best;
    best.reserve(found_.size());
    for (const auto& [family, found] : found_) best.push_back(&found);
    std::ranges::stable_sort(best, {}, &Found::score);
    best.resize(std::min(best.size(), question_.options.most_layouts));
    return best;
  }

  // The candidates.

  /// A tensor group stays within a node, unless the config says otherwise.
  [[nodiscard]] std::vector<RowRanks> row_splits() const {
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

  /// No layout with these ranks is quicker than their share of the plainest step.
  void offer_all_with(const RowRanks& parallel) {
    const Candidate plainest{.parallel = parallel, .micro_size = 2};
    const Outline& two = compiled_outline(plainest);
    const double rows = static_cast<double>(config_.batch.global_size) * parallel.size() / question_.world_size;
    double seconds = two.embedding.seconds + (two.blocks * two.block.seconds) + two.head.seconds;
    if (rows > 2) {
      const Outline& one = compiled_outline({.parallel = parallel});
      seconds = 2 * (seconds - one.embedding.seconds - (one.blocks * one.block.seconds) - one.head.seconds);
    }
    queue_.push({.score = seconds * rows / 2, .candidate = plainest, .stands_for_all = true});
  }

  void sketch_pipelines(Candidate candidate) {
    const int blocks = compiled_outline(candidate).blocks;
    const int ranks = question_.world_size / candidate.parallel.size();
    for (const int stages : divisors_of(ranks)) {
      if (stages > std::min(blocks, most_pipeline_stages) || config_.batch.global_size % (ranks / stages) != 0)
        continue;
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

  void sketch_shardings(Candidate candidate, int data_ranks) {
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

  void sketch_batches(Candidate candidate, const StateTeams& teams, std::int64_t rows) {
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

  /// Of the stages that come to the same, the config's own, or else the highest.
  [[nodiscard]] int stage_to_name(Candidate candidate) const {
    const int in_effect = stage_in_effect(candidate);
    candidate.zero_stage = own_.zero_stage;
    return stage_in_effect(candidate) == in_effect ? own_.zero_stage : in_effect;
  }

  void sketch_offloadings(Candidate candidate, const StateTeams& teams) {
    const Outline outline = outline_at_size(candidate);
    bool is_roomy = false;
    for (const Offloading& offloading : offloadings) {
      candidate.offloading = offloading;
      if (offloading != own_.offloading && (is_roomy || (offloading != Offloading{} && !question_.options.may_offload)))
        continue;
      if (candidate.zero_stage != stage_to_name(candidate)) continue;
      const Sketch sketch(question_, speeds_, outline, teams, candidate);
      const auto bytes = static_cast<std::int64_t>(sketch.device_bytes());
      least_bytes_ = std::min(least_bytes_.value_or(bytes), bytes);
      const std::optional<std::vector<int>> blocks = sketch.deal();
      if (!blocks) continue;
      const Entry entry{score_of(sketch.seconds(*blocks), candidate), candidate,
                        outline.instructions * static_cast<double>(candidate.micro_batches)};
      if (entry.score < score_to_beat_) queue_.push(entry);
      if (!leanest_ || bytes < leanest_bytes_) std::tie(leanest_, leanest_bytes_) = std::pair(entry, bytes);
      is_roomy = is_roomy || 2 * bytes < question_.limits.device_bytes.value_or(0);
    }
  }

  // Their outlines.

  [[nodiscard]] ModelProfile profile_of(const Model& model, const Config& config) const {
    return compile(model, question_.compile_options(config)).profile;
  }

  const Outline& compiled_outline(const Candidate& of) {
    const bool splits = of.schedule == Schedule::zero_bubble;
    const auto key = std::tuple(of.parallel.tensor, of.parallel.context, of.parallel.expert, of.checkpointing, splits,
                                of.micro_size);
    if (!outlines_.contains(key)) {
      const Candidate plain{.parallel = of.parallel,
                            .stages = splits ? 2 : 1,
                            .schedule = of.schedule,
                            .micro_size = of.micro_size,
                            .checkpointing = of.checkpointing};
      const Mesh mesh = mesh_of({.parallel = of.parallel}, question_.world_size);
      const ModelProfile model = profile_of(sample_, with_candidate(config_, plain));
      spent_ += effort_of(model) / 2;
      outlines_.emplace(
          key, outline_of(model, static_cast<int>(question_.model->units.size()) - 2, speeds_, mesh, per_node_));
    }
    return outlines_.at(key);
  }

  Outline outline_at_size(Candidate candidate) {
    const std::int64_t rows = std::exchange(candidate.micro_size, 1);
    const Outline& one = compiled_outline(candidate);
    candidate.micro_size = 2;
    return rows == 1 ? one : outline_for(rows, one, compiled_outline(candidate));
  }

  // Their plans.

  /// Gives the config a partition with a name if one is as good as `blocks`, and returns the blocks that it has.
  std::vector<int> choose_partition(Config& config, const ModelProfile& model, const Sketch& sketch,
                                    const std::vector<int>& blocks) const {
    PipelineConfig& pipeline = config.pipeline;
    if (pipeline.stages == 1) return blocks;
    const double good_enough = sketch.seconds(blocks) * (1.005 + question_.options.cost_of_change);
    for (const Partition named : {pipeline.partition, Partition::balanced, Partition::uniform}) {
      pipeline.partition = named;
      std::vector<int> counts(blocks.size());
      std::size_t index = 0;
      for (const planner::Chunk& chunk : planner::partition_units(config, model))
        counts[index++ % counts.size()] += static_cast<int>(chunk.size());
      --counts.front();
      --counts.back();
      if (sketch.has_room_for(counts) && sketch.seconds(counts) <= good_enough) return counts;
    }
    pipeline.partition = Partition::listed;
    return pipeline.blocks_per_stage = blocks;
  }

  /// If only some stages are too full, their blocks are dealt again.
  void try_out(const Entry& entry) {
    constexpr int most_deals = 3;
    const Candidate& candidate = entry.candidate;
    const Family family = family_of(candidate);
    const bool has_found = found_.contains(family);
    if (has_found && found_.at(family).score <= entry.score) return;
    if (!found_.empty() &&
        (spent_on_[family] > allowance(effort_for_family, has_found) || spent_ + entry.effort > most_effort))
      return;
    Sketch sketch(question_, speeds_, outline_at_size(candidate),
                  teams_in(mesh_of(candidate, question_.world_size), per_node_), candidate);
    const ModelProfile model = profile_of(*question_.model, with_candidate(config_, candidate));
    std::optional<std::vector<int>> dealt = sketch.deal();
    for (int deal = 0; dealt && deal < most_deals; ++deal) {
      Config config = with_candidate(config_, candidate);
      const std::vector<int> blocks = choose_partition(config, model, sketch, *dealt);
      const Trial trial = plan(config, model);
      const double bias = trial.seconds / sketch.seconds(blocks);
      double& least = biases_.try_emplace(kind_of(candidate), bias).first->second;
      least = std::min(least, bias);
      if (trial.stage_bytes.empty()) return;
      for (int stage = 0; stage < candidate.stages; ++stage)
        sketch.correct(stage, blocks[stage], static_cast<double>(trial.stage_bytes[stage]));
      dealt = sketch.has_room_for(blocks) ? std::nullopt : sketch.deal();
    }
  }

  void plan(const Config& config) { plan(config, profile_of(*question_.model, config)); }

  struct Trial {
    double seconds = 0;
    std::vector<std::int64_t> stage_bytes;  ///< If it does not fit: what a device of each stage needs.
  };

  /// Keeps a layout that fits.
  Trial plan(const Config& config, const ModelProfile& model) {
    const Candidate candidate = candidate_of(config);
    const Family family = family_of(candidate);
    const Plan made = make_plan(config, model, question_.world_size);
    const double cost = effort_of(made, model);
    spent_ += cost;
    spent_on_[family] += cost;
    Prediction prediction = predict(made, config, model, question_.hardware.cuda);
    const auto sent = static_cast<double>(most_bytes_sent(prediction));
    if (&config == &config_) own_bytes_sent_ = sent;
    const StepTime time = simulate(made, config, model, question_.hardware);
    if (!question_.limits.allow(prediction, per_node_, question_.hardware.cuda)) {
      std::vector<std::int64_t> bytes(made.stages.size());
      for (const RankPrediction& rank : prediction.ranks)
        bytes[rank.stage] = std::max(bytes[rank.stage], rank.device_bytes());
      return {time.seconds, bytes};
    }
    const int repartitions =
        config.pipeline.stages > 1 && config.pipeline.partition != config_.pipeline.partition ? 1 : 0;
    const double doublings = own_bytes_sent_ > 0 ? std::max(0.0, std::log2(sent / own_bytes_sent_)) : 0;
    const double score = score_of(time.seconds, candidate, repartitions + (doublings / 2));
    if (!found_.contains(family) || score < found_.at(family).score)
      found_[family] = {score, {config, sets_between(config_, config), std::move(prediction), time}};
    if (found_.size() >= question_.options.most_layouts) score_to_beat_ = ranking().back()->score;
    return {time.seconds};
  }

  const LayoutQuestion& question_;
  const Config& config_;
  Model sample_;
  Candidate own_;
  Speeds speeds_;
  int per_node_;
  std::map<std::tuple<int, int, int, CheckpointingMode, bool, std::int64_t>, Outline> outlines_;
  std::priority_queue<Entry> queue_;
  std::optional<Entry> leanest_;
  std::int64_t leanest_bytes_ = 0;
  std::optional<std::int64_t> least_bytes_;
  std::map<Family, Found> found_;
  std::map<Kind, double> biases_;
  std::map<Family, double> spent_on_;
  double score_to_beat_ = HUGE_VAL;
  double spent_ = 0;
  double own_bytes_sent_ = 0;
};

}  // namespace
}  // namespace layouts

LayoutAnswer find_layouts(const LayoutQuestion& question) { return layouts::Search(question).run(); }

std::int64_t bucket_size_for(std::int64_t owners) {
  constexpr std::int64_t slice_elements = 4'000'000;
  constexpr std::int64_t largest_bucket = 500'000'000;
  return std::min(owners * slice_elements, largest_bucket);
}

}  // namespace zt
