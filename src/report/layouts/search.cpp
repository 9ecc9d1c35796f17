// Best first: candidates wait in the order of their sketches, and each in turn is planned and simulated, until none
// that is left could make the list. The effort is counted and not timed, so the answer is the same on any machine.

#include "report/layouts/search.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <queue>

#include "plan/partition.hpp"
#include "report/layouts/space.hpp"
#include "support/error.hpp"

namespace zt {
namespace layouts {
namespace {

/// What the search may spend, in all and on one family, where an instruction to plan counts 1. That is about a
/// microsecond. Until something fits, it may take more.
constexpr double most_effort = 1e7;
constexpr double effort_for_family = most_effort / 16;
constexpr double patience = 2;

constexpr double effort_of_any_plan = 1e4;
constexpr double effort_of_unit = 100;  ///< To compile it.

/// With the packing of the arena, and the prediction for each rank.
double effort_of(const Plan& plan) {
  std::size_t sum = 0;
  for (const StagePlan& stage : plan.stages) {
    sum += stage.train.instructions.size() + (10 * std::min<std::size_t>(stage.buffers.size(), 3000)) +
           (stage.layout.buckets.size() * plan.mesh.stage_ranks() / 4);
  }
  return static_cast<double>(sum);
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
        own_(candidate_of(config_)),
        space_(question, [this](const Sketched& sketched) { enqueue(sketched); }),
        per_node_(config_.launch.nproc_per_node) {}

  LayoutAnswer run() {
    const std::vector<RowRanks> splits = space_.row_splits();
    const auto is_own = [&](const RowRanks& one) {
      return std::tie(one.context, one.tensor, one.expert) ==
             std::tie(own_.parallel.context, own_.parallel.tensor, own_.parallel.expert);
    };
    if (!config_.batch.is_open() && std::ranges::any_of(splits, is_own)) unless_refused([&] { plan(config_); });
    go_through(splits);
    if (found_.empty()) {
      space_.widen();
      go_through(splits);
    }
    // Sketches are hopeful, so the effort can all go to layouts that nearly fit.
    if (found_.empty() && leanest_) unless_refused([&] { try_out(*leanest_); });
    LayoutAnswer answer{.least_device_bytes = space_.least_device_bytes()};
    for (const Found* found : ranking()) answer.layouts.push_back(found->layout);
    return answer;
  }

 private:
  void go_through(const std::vector<RowRanks>& splits) {
    for (const RowRanks& parallel : splits) {
      unless_refused([&] {
        queue_.push({.score = space_.least_seconds(parallel), .candidate = {parallel}, .stands_for_all = true});
      });
    }
    while (!queue_.empty() && spent() < allowance(most_effort, !found_.empty())) {
      Entry entry = queue_.top();
      queue_.pop();
      if (entry.score >= score_to_beat_) continue;
      if (entry.stands_for_all) {
        unless_refused([&] { space_.sketch_all_with(entry.candidate.parallel); });
      } else if (bias_of(entry.candidate) > entry.bias) {
        entry.bias = bias_of(entry.candidate);
        queue_.push(entry);
      } else {
        unless_refused([&] { try_out(entry); });
      }
    }
  }

  static void unless_refused(const auto& work) {
    try {
      work();
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): a layout that cannot be planned is left out
    }
  }
  [[nodiscard]] double spent() const {
    return spent_ + (effort_of_unit * static_cast<double>(space_.units_compiled()));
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

  void enqueue(const Sketched& sketched) {
    const Entry entry{score_of(sketched.seconds, sketched.candidate), sketched.candidate, sketched.instructions};
    if (entry.score < score_to_beat_) queue_.push(entry);
    if (!leanest_ || sketched.device_bytes < leanest_bytes_)
      std::tie(leanest_, leanest_bytes_) = std::pair(entry, sketched.device_bytes);
  }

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
        (spent_on_[family] > allowance(effort_for_family, has_found) || spent() + entry.effort > most_effort))
      return;
    Sketch sketch = space_.sketch_of(candidate);
    spent_ += effort_of_any_plan + (2 * effort_of_unit * static_cast<double>(question_.model->units.size()));
    const ModelProfile model = profile_under(question_, *question_.model, with_candidate(config_, candidate));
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

  void plan(const Config& config) { plan(config, profile_under(question_, *question_.model, config)); }

  struct Trial {
    double seconds = 0;
    std::vector<std::int64_t> stage_bytes;  ///< If it does not fit: what a device of each stage needs.
  };

  /// Keeps a layout that fits.
  Trial plan(const Config& config, const ModelProfile& model) {
    const Candidate candidate = candidate_of(config);
    const Family family = family_of(candidate);
    const Plan made = make_plan(config, model, question_.world_size);
    const double cost = effort_of(made);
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
  Candidate own_;
  Space space_;
  int per_node_;
  std::priority_queue<Entry> queue_;
  std::optional<Entry> leanest_;
  std::int64_t leanest_bytes_ = 0;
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
