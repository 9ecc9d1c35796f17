#include "plan/plan.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "plan/passes.hpp"
#include "plan/predict.hpp"
#include "plan/sharding.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

using planner::Inputs;
using planner::ProgramDraft;

/// Limits on the size of a plan, so that a slip in the config is refused before it fills the memory.
constexpr double most_unit_runs = 2.5e5;
constexpr double most_reductions = 1.5e6;
constexpr double most_slices = 5e7;

constexpr double large_bubble = 0.25;

Inputs make_inputs(const Config& config, const ModelProfile& model, int world_size) {
  expect(world_size > 0 && world_size % config.ranks_per_replica() == 0, "the replicas share out the ranks evenly");
  expect(config.batch.accumulation_steps >= 1 && model.units.size() >= 2, "a job has a micro-batch, and two ends");
  Inputs inputs{.config = config,
                .model = model,
                .chunks = planner::partition_units(config, model),
                .users = Table<ParamId, int>(model.parameters.size())};
  distribute(inputs, world_size);
  for (const UnitProfile& unit : model.units) {
    for (const ParamId parameter : unit.parameters) ++inputs.users[parameter];
  }
  return inputs;
}

bool cuts_any(const Inputs& inputs, Axes Sharding::* what) {
  return std::ranges::any_of(inputs.shardings,
                             [&](const Sharding& sharding) { return static_cast<bool>(sharding.*what); });
}

void check_plan_size(const Inputs& inputs) {
  const Config& config = inputs.config;
  const auto micro_batches = static_cast<double>(config.batch.accumulation_steps);
  const auto units = static_cast<double>(inputs.model.units.size());
  if (micro_batches * units > most_unit_runs) {
    throw InputError(
        "{}: a step of {} micro-batches is too long to plan; this model allows {}: raise batch.micro_size, or lower "
        "batch.global_size",
        config.origin(config.is_set("batch.accumulation_steps") ? "batch.accumulation_steps" : "batch.global_size"),
        config.batch.accumulation_steps, std::floor(most_unit_runs / units));
  }
  double elements = 0;
  for (const Parameter& parameter : inputs.model.parameters) elements += static_cast<double>(parameter.elements());
  const double rounds = cuts_any(inputs, &Sharding::gradients) || config.offload.moves_parameters() ? micro_batches : 1;
  const double most_buckets = std::min(most_reductions / rounds, most_slices / inputs.most_owners());
  const double buckets = elements / static_cast<double>(planner::full_bucket_elements(inputs));
  if (buckets > most_buckets) {
    throw InputError(
        "{}: zero.reduce_bucket_size = {} cuts the model into {} buckets, too many to plan; {:.0f} would work",
        config.origin("zero.reduce_bucket_size"), config.zero.reduce_bucket_size, format_count(buckets),
        std::pow(10, std::ceil(std::log10(2 * elements / most_buckets))));
  }
}

std::vector<StagePlan> make_stages(const Inputs& inputs) {
  std::vector<StagePlan> stages(inputs.mesh.stages());
  for (std::size_t chunk = 0; chunk < inputs.chunks.size(); ++chunk) {
    std::vector<UnitId>& units = stages[chunk % stages.size()].units;
    units.insert(units.end(), inputs.chunks[chunk].begin(), inputs.chunks[chunk].end());
  }
  for (StagePlan& stage : stages) {
    planner::shard_stage(inputs, stage);
    stage.share = planner::share_weights(stage);
  }
  return stages;
}

/// What training and evaluation have in common: computes with their activations and weights.
std::vector<ProgramDraft> draft_programs(const Inputs& inputs, planner::Timetable& timetable,
                                         std::vector<StagePlan>& stages) {
  std::vector<ProgramDraft> drafts;
  drafts.reserve(stages.size());
  for (std::size_t stage = 0; stage < stages.size(); ++stage) {
    std::vector<planner::Gap> gaps(timetable.stages[stage].size() + 1);
    drafts.push_back({.stage = stages[stage], .computes = std::move(timetable.stages[stage]), .gaps = std::move(gaps)});
    add_activations(inputs, drafts.back());
    add_weights(inputs, drafts.back());
    offload_activations(inputs, drafts.back());
  }
  add_pipeline_transfers(inputs, drafts);
  return drafts;
}

void plan_training(const Inputs& inputs, Plan& plan) {
  planner::Timetable timetable = schedule_training(inputs);
  for (ProgramDraft& draft : draft_programs(inputs, timetable, plan.stages)) {
    add_gradients(inputs, draft);
    add_update(inputs, draft);
    draft.stage.train = assemble(inputs, draft);
  }
  plan.timeline = std::move(timetable.tasks);
}

void plan_evaluation(const Inputs& inputs, Plan& plan) {
  planner::Timetable timetable = schedule_evaluation(inputs);
  for (ProgramDraft& draft : draft_programs(inputs, timetable, plan.stages)) {
    draft.ending.emplace_back(Agree{});
    draft.stage.evaluate = assemble(inputs, draft);
  }
}

/// The idle share that no number of micro-batches fills, since all stages keep the pace of the busiest.
double uneven_share(const Plan& plan) {
  std::vector<double> busy(plan.mesh.stages());
  for (const TimedTask& task : plan.timeline) busy[task.stage] += task.end - task.start;
  return 1 - (std::reduce(busy.begin(), busy.end()) / (std::ranges::max(busy) * plan.mesh.stages()));
}

std::string bubble_notice(const Inputs& inputs, const Plan& plan, double bubble) {
  const char* advice = "more micro-batches (batch.accumulation_steps) would fill it";
  if (uneven_share(plan) > bubble / 2) {
    advice = inputs.config.pipeline.partition == Partition::balanced
                 ? "the layers do not share out evenly among this many stages"
                 : "the stages are uneven, so try pipeline.partition = \"balanced\" or fewer stages";
  }
  return fmt::format("the pipeline is idle for {:.0f}% of each step; {}", 100 * bubble, advice);
}

void add_notices(const Inputs& inputs, Plan& plan) {
  if (inputs.config.offload.moves_parameters() && inputs.micro_batches() > 1) {
    plan.notices.push_back(
        fmt::format("what is offloaded travels in every micro-batch, {} times a step; a larger batch.micro_size moves "
                    "less, if it fits",
                    inputs.micro_batches()));
  } else if (cuts_any(inputs, &Sharding::gradients) && inputs.micro_batches() > 1) {
    plan.notices.push_back(
        fmt::format("{} in every micro-batch, {} times a step; zero.stage = 1 does so once, if it fits",
                    cuts_any(inputs, &Sharding::weights) ? "ZeRO-3 gathers weights and reduces gradients"
                                                         : "ZeRO-2 reduces gradients",
                    inputs.micro_batches()));
  }
  const std::int64_t bucket = planner::full_bucket_elements(inputs);
  if (inputs.most_owners() > 1 && bucket > inputs.config.zero.reduce_bucket_size) {
    plan.notices.push_back(
        fmt::format("zero.reduce_bucket_size = {} is less than an aligned slice for each of {} ranks; buckets hold {}",
                    inputs.config.zero.reduce_bucket_size, inputs.most_owners(), bucket));
  }
  if (const double bubble = bubble_fraction(plan); bubble > large_bubble)
    plan.notices.push_back(bubble_notice(inputs, plan, bubble));
}

std::vector<Axes> teams_in(const std::vector<StagePlan>& stages) {
  std::vector<Axes> teams{world_axes, {Axis::pipeline}};
  for (const StagePlan& stage : stages) {
    for (const Program* program : {&stage.share, &stage.train, &stage.evaluate}) {
      for (const Instruction& instruction : program->instructions) {
        const auto add_team = [&](const auto& kind) {
          if constexpr (requires { kind.axes; }) {
            if (std::ranges::count(teams, kind.axes) == 0) teams.push_back(kind.axes);
          }
        };
        std::visit(add_team, instruction);
      }
    }
  }
  return teams;
}

Plan plan_programs(const Inputs& inputs, bool with_training) {
  check_plan_size(inputs);
  Plan plan{.mesh = inputs.mesh, .micro_batches = inputs.micro_batches(), .stages = make_stages(inputs)};
  if (with_training) plan_training(inputs, plan);
  plan_evaluation(inputs, plan);
  plan.teams = teams_in(plan.stages);
  if (with_training) add_notices(inputs, plan);
  return plan;
}

}  // namespace

Plan make_plan(const Config& config, const ModelProfile& model, int world_size) {
  return plan_programs(make_inputs(config, model, world_size), true);
}

Plan make_evaluation_plan(const Config& config, const ModelProfile& model, int world_size) {
  return plan_programs(make_inputs(config, model, world_size), false);
}

}  // namespace zt
