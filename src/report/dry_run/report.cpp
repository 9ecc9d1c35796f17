#include "report/dry_run/report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "config/datum.hpp"
#include "config/load.hpp"
#include "report/layouts/listing.hpp"
#include "support/files.hpp"
#include "support/text.hpp"
#include "support/wording.hpp"
#include "support/wrap.hpp"

namespace zt {
namespace {

constexpr std::size_t label_columns = 9;
constexpr std::size_t bar_columns = 30;
constexpr std::size_t timeline_columns = 72;
constexpr int most_stage_rows = 8;

constexpr std::array<std::string_view, purpose_count> purpose_names{"parameters", "gradients", "optimizer",
                                                                    "activations", "buffers"};
constexpr std::string_view purpose_letters = "PGOAB";

std::string paragraph(std::string_view label, std::string_view text) {
  return wrap(text, fmt::format("{:<{}}", label, label_columns), std::string(label_columns, ' '));
}

std::int64_t blocks_of(const StagePlan& stage, const ModelProfile& model) {
  return std::ranges::count_if(stage.units,
                               [&](UnitId unit) { return unit.value > 0 && unit.value + 1 < std::ssize(model.units); });
}

std::string model_line(const DryRunFacts& facts) {
  const Config& config = facts.config;
  std::string line =
      fmt::format("{}, {}, {} parameters", facts.model_type, counted(std::ssize(facts.model.units) - 2, "block"),
                  format_count(static_cast<double>(facts.parameters)));
  if (facts.trainable_parameters != facts.parameters) {
    line += fmt::format(" ({} train{})", format_count(static_cast<double>(facts.trainable_parameters)),
                        config.lora ? ", by LoRA" : "");
  }
  return line + ", from " + facts.weights_from;
}

std::string rate_text(const DryRunFacts& facts) {
  const Config& config = facts.config;
  std::string text = fmt::format("lr {} {}", config.optimizer.lr, value_text(config, "lr_schedule.type"));
  if (config.lr_schedule.type == LrScheduleType::constant && facts.first_lr == facts.last_lr) return text;
  return text + fmt::format(": {:.3g} at step {}, {:.3g} at step {}", facts.first_lr, facts.first_step, facts.last_lr,
                            facts.steps);
}

std::string data_line(const DryRunFacts& facts) {
  const double epochs = static_cast<double>(facts.steps) * static_cast<double>(facts.config.batch.global_size) /
                        static_cast<double>(facts.samples);
  return fmt::format("{}{} of {} tokens{}; {} = {} epochs", facts.samples_estimated ? "about " : "",
                     counted(facts.samples, "row"), facts.config.data.sequence_length,
                     facts.validation_samples > 0 ? fmt::format(", {} to validate", facts.validation_samples) : "",
                     counted(facts.steps, "step"), epochs < 100 ? fmt::format("{:.3g}", epochs) : format_count(epochs));
}

std::string job_section(const DryRunFacts& facts) {
  const Config& config = facts.config;
  const BatchConfig& batch = config.batch;
  const Mesh& mesh = facts.plan.mesh;
  const auto value = [&](const std::string& key) { return value_text(config, key); };
  const std::string stages = fmt::format(" x {} pipeline stages ({})", mesh.stages(), value("pipeline.schedule"));
  return paragraph("model", model_line(facts)) + paragraph("data", data_line(facts)) +
         paragraph("batch",
                   fmt::format("{} = {} micro x {} accumulation x {} data-parallel; {} tokens",
                               counted(batch.global_size, "row"), batch.micro_size, batch.accumulation_steps,
                               mesh.data_ranks(),
                               format_count(static_cast<double>(batch.global_size * config.data.sequence_length)))) +
         paragraph("ranks", fmt::format("{} on {} = {} data-parallel ({}){}{}", mesh.world_size(),
                                        facts.cuda ? "cuda" : "cpu", mesh.data_ranks(), describe_zero(config),
                                        describe_parallel(config), mesh.stages() > 1 ? stages : "")) +
         paragraph("step",
                   fmt::format("{}, compile {}, checkpointing {}{}; {}{}, {}", describe_formats(config),
                               value("compile.mode"), value("activation_checkpointing.mode"), describe_offload(config),
                               config.dpo ? "DPO, " : "", value("optimizer.type"), rate_text(facts))) +
         paragraph("output", short_path(config.run.output_dir).string());
}

/// The stages that get a row: all, or those at both ends and the fullest.
std::vector<int> stages_shown(const DryRunFacts& facts) {
  const int stages = facts.plan.mesh.stages();
  const int fullest = std::ranges::max(facts.prediction.ranks, {}, &RankPrediction::peak_tensor_bytes).stage;
  std::vector<int> shown;
  for (int stage = 0; stage < stages; ++stage) {
    if (stages <= most_stage_rows || stage < 2 || stage >= stages - 2 || stage == fullest) shown.push_back(stage);
  }
  return shown;
}

/// A line from `row_of` for each stage that is shown, with a mark where some are left out.
std::string stage_rows(const DryRunFacts& facts, const std::function<std::string(int)>& row_of) {
  std::string rows;
  int next = 0;
  for (const int stage : stages_shown(facts)) {
    if (stage != next) rows += "  ...\n";
    rows += fmt::format("{:>5}  {}\n", stage, row_of(stage));
    next = stage + 1;
  }
  return rows;
}

std::string memory_bar(const RankPrediction& rank, std::int64_t full_bytes) {
  std::string bar;
  double bytes = 0;
  for (std::size_t purpose = 0; purpose < purpose_count; ++purpose) {
    bytes += static_cast<double>(rank.peak_by_purpose.at(purpose));
    bar.resize(std::lround(bytes / static_cast<double>(full_bytes) * bar_columns), purpose_letters[purpose]);
  }
  return bar;
}

std::string memory_row(const DryRunFacts& facts, int stage) {
  const Mesh& mesh = facts.plan.mesh;
  const auto replicas = std::span(facts.prediction.ranks).subspan(mesh.first_rank_of(stage), mesh.stage_ranks());
  const RankPrediction fullest = std::ranges::max(replicas, {}, &RankPrediction::peak_tensor_bytes);
  const RankPrediction busiest = std::ranges::max(replicas, {}, &RankPrediction::bytes_sent_per_step);
  std::string layers = fmt::to_string(blocks_of(facts.plan.stages.at(stage), facts.model));
  if (mesh.stages() > 1 && stage == 0) layers += " +embed";
  if (mesh.stages() > 1 && stage == mesh.stages() - 1) layers += " +head";
  return fmt::format("{:<11}{:<{}}{:>10}{:>10}{:>12}", layers, memory_bar(fullest, largest_peak(facts.prediction)),
                     bar_columns, format_bytes(fullest.peak_tensor_bytes), format_bytes(busiest.bytes_sent_per_step),
                     busiest.collectives_per_step);
}

std::string host_section(const DryRunFacts& facts) {
  const auto most = [&](std::int64_t RankPrediction::* field) {
    return std::ranges::max(facts.prediction.ranks, {}, field).*field;
  };
  const std::int64_t always = most(&RankPrediction::offloaded_bytes);
  const std::int64_t saving = most(&RankPrediction::host_bytes);
  if (!facts.config.offload.moves_any())
    return paragraph("host", fmt::format("{} more on a rank while a checkpoint is saved", format_bytes(saving)));
  const int ranks_per_node = facts.config.launch.nproc_per_node;
  std::string text = fmt::format("{} more on a rank", format_bytes(always));
  if (saving > always) text += fmt::format(", or {} while a checkpoint is saved", format_bytes(saving));
  if (ranks_per_node > 1 || !facts.cuda)
    text +=
        fmt::format("; a node needs {}", format_bytes(largest_host_need(facts.prediction, ranks_per_node, facts.cuda)));
  text = paragraph("host", text + fmt::format("; {} a step cross to or from the device",
                                              format_bytes(most(&RankPrediction::bytes_moved_per_step))));
  if (facts.config.offload.optimizer != Tier::disk) return text;
  return text + paragraph("disk", fmt::format("{} a rank in {}, read and written in each step",
                                              format_bytes(most(&RankPrediction::disk_bytes)),
                                              short_path(facts.config.offload_folder()).string()));
}

std::string memory_section(const DryRunFacts& facts) {
  const RankPrediction fullest = std::ranges::max(facts.prediction.ranks, {}, &RankPrediction::peak_tensor_bytes);
  std::string text = fmt::format("stage  {:<11}{:<{}}{:>10}{:>10}{:>12}\n", "layers", "memory of a rank", bar_columns,
                                 "peak", "sent/step", "collectives");
  text += stage_rows(facts, [&](int stage) { return memory_row(facts, stage); });
  for (std::size_t purpose = 0; purpose < purpose_count; ++purpose) {
    const std::string label = purpose == 0 ? fmt::format("rank {}", fullest.rank) : "";
    if (purpose % 3 == 0) text += fmt::format("{}{:<{}}", purpose == 0 ? "" : "\n", label, label_columns);
    text += fmt::format("{}{} {:<11}{:>9}", purpose % 3 == 0 ? "" : "  ", purpose_letters[purpose],
                        purpose_names.at(purpose), format_bytes(fullest.peak_by_purpose.at(purpose)));
  }
  text += '\n';
  if (facts.config.launch.nproc_per_node < facts.plan.mesh.world_size()) {
    const auto within = [](const RankPrediction& rank) {
      return rank.bytes_sent_per_step - rank.bytes_between_nodes_per_step;
    };
    text += paragraph("traffic", fmt::format("up to {} a step within a node, and {} to other nodes",
                                             format_bytes(within(std::ranges::max(facts.prediction.ranks, {}, within))),
                                             format_bytes(most_bytes_between_nodes(facts.prediction))));
  }
  if (facts.cuda) {
    text +=
        paragraph("device", fmt::format("{} more on a GPU for the CUDA context{}", format_bytes(fullest.overhead_bytes),
                                        facts.plan.mesh.world_size() > 1 ? " and NCCL" : ""));
  }
  return text + host_section(facts);
}

/// Capital and small letters take turns, so that neighbouring micro-batches can be told apart.
char letter_of(const TimedTask& task) {
  std::string_view letters = task.phase == Phase::forward ? "Ff" : "Bb";
  if (task.phase == Phase::backward_weights) letters = "Ww";
  return letters[task.micro_batch % 2];
}

/// Each column shows what fills most of its time.
std::string timeline_row(const Plan& plan, int stage) {
  const double column_time = std::ranges::max(plan.timeline, {}, &TimedTask::end).end / timeline_columns;
  std::vector<std::map<char, double>> columns(timeline_columns);
  for (const TimedTask& task : plan.timeline) {
    if (task.stage != stage) continue;
    const double start = task.start / column_time;
    const double end = task.end / column_time;
    for (auto column = static_cast<std::size_t>(start); column < timeline_columns; ++column) {
      const auto left = static_cast<double>(column);
      if (left >= end) break;
      columns[column][letter_of(task)] += std::min(end, left + 1) - std::max(start, left);
    }
  }
  std::string row;
  for (const std::map<char, double>& shares : columns) {
    double busy = 0;
    for (const auto& [letter, share] : shares) busy += share;
    row +=
        busy < 0.5 ? '.' : std::ranges::max_element(shares, {}, [](const auto& entry) { return entry.second; })->first;
  }
  return row;
}

std::string timeline_section(const DryRunFacts& facts) {
  const Plan& plan = facts.plan;
  if (plan.mesh.stages() == 1) return "";
  const bool split =
      std::ranges::find(plan.timeline, Phase::backward_weights, &TimedTask::phase) != plan.timeline.end();
  return fmt::format("\nstage  one step, {:.1f}% idle (F forward, B backward, {}. idle)\n",
                     100 * facts.prediction.bubble_fraction, split ? "W weight gradients, " : "") +
         stage_rows(facts, [&](int stage) { return timeline_row(plan, stage); });
}

std::int64_t steps_left(const DryRunFacts& facts) { return facts.steps - facts.first_step + 1; }

std::string time_section(const DryRunFacts& facts) {
  if (!facts.hardware) return "";
  const Hardware& hardware = *facts.hardware;
  const StepTime& time = facts.time;
  std::string source = describe_source(hardware);
  const int per_node = facts.config.launch.nproc_per_node;
  for (const auto& [table, used] :
       {std::pair("node", per_node > 1), std::pair("network", per_node < facts.plan.mesh.world_size())}) {
    if (used && hardware.source == Hardware::Source::measured && hardware.inherited.contains(table))
      source += fmt::format(", but not its [{}] links", table);
  }
  const auto percent = [&](double seconds) { return 100 * seconds / time.seconds; };
  return '\n' + paragraph("hardware", fmt::format("{}: {}", hardware.name, source)) +
         paragraph("time", fmt::format("{} a step, {} for {}; {} tokens/s, {:.0f}% MFU", format_step_time(time.seconds),
                                       format_duration(time.seconds * static_cast<double>(steps_left(facts))),
                                       counted(steps_left(facts), "step"),
                                       format_count(std::round(time.tokens_per_second)), 100 * time.mfu)) +
         paragraph("", fmt::format("{:.0f}% compute, {:.0f}% exposed transfers, {:.0f}% idle pipeline",
                                   percent(time.compute_seconds), percent(time.transfer_seconds),
                                   percent(time.idle_seconds)));
}

bool fits(const DryRunFacts& facts) {
  return !facts.device_bytes || largest_device_need(facts.prediction) <= *facts.device_bytes;
}

Datum rank_json(const RankPrediction& rank) {
  Datum json = Datum::of_table();
  json.put("rank", Datum::of_integer(rank.rank));
  json.put("stage", Datum::of_integer(rank.stage));
  json.put("owned_elements", Datum::of_integer(rank.owned_elements));
  json.put("peak_tensor_bytes", Datum::of_integer(rank.peak_tensor_bytes));
  for (std::size_t purpose = 0; purpose < purpose_count; ++purpose) {
    json.table("peak_by_purpose").put(purpose_names.at(purpose), Datum::of_integer(rank.peak_by_purpose.at(purpose)));
  }
  json.put("overhead_bytes", Datum::of_integer(rank.overhead_bytes));
  json.put("host_bytes", Datum::of_integer(rank.host_bytes));
  json.put("offloaded_bytes", Datum::of_integer(rank.offloaded_bytes));
  json.put("disk_bytes", Datum::of_integer(rank.disk_bytes));
  json.put("bytes_moved_per_step", Datum::of_integer(rank.bytes_moved_per_step));
  json.put("bytes_sent_per_step", Datum::of_integer(rank.bytes_sent_per_step));
  json.put("bytes_between_nodes_per_step", Datum::of_integer(rank.bytes_between_nodes_per_step));
  json.put("collectives_per_step", Datum::of_integer(rank.collectives_per_step));
  return json;
}

}  // namespace

std::string dry_run_text(const DryRunFacts& facts) {
  std::string text = "Dry run: the plan is verified, and nothing was started.\n\n" + job_section(facts) + '\n' +
                     memory_section(facts) + timeline_section(facts) + time_section(facts);
  if (!facts.notices.empty() || facts.device_bytes) text += '\n';
  for (const std::string& notice : facts.notices) text += paragraph("notice:", notice);
  if (facts.device_bytes) {
    text += fmt::format("The job {} in {}: its peak is {}.\n", fits(facts) ? "fits" : "does not fit",
                        format_bytes(*facts.device_bytes), format_bytes(largest_device_need(facts.prediction)));
  }
  return text;
}

std::string dry_run_json(const DryRunFacts& facts) {
  const Mesh& mesh = facts.plan.mesh;
  Datum json = Datum::of_table();
  json.put("world_size", Datum::of_integer(mesh.world_size()));
  json.put("data_parallel", Datum::of_integer(mesh.data_ranks()));
  json.put("pipeline_stages", Datum::of_integer(mesh.stages()));
  json.put("context_parallel", Datum::of_integer(mesh.size({Axis::context})));
  json.put("tensor_parallel", Datum::of_integer(mesh.size({Axis::tensor})));
  json.put("expert_parallel", Datum::of_integer(mesh.expert_ranks));
  json.put("device", Datum::of_text(facts.cuda ? "cuda" : "cpu"));
  json.put("parameters", Datum::of_integer(facts.parameters));
  json.put("trainable_parameters", Datum::of_integer(facts.trainable_parameters));
  json.put("steps", Datum::of_integer(facts.steps));
  json.put("weights_from", Datum::of_text(facts.weights_from));
  json.put("first_lr", Datum::of_number(facts.first_lr));
  json.put("last_lr", Datum::of_number(facts.last_lr));
  json.put("samples", Datum::of_integer(facts.samples));
  json.put("samples_estimated", Datum::of_boolean(facts.samples_estimated));
  Datum& blocks = json.put("blocks_per_stage", Datum::of_list());
  for (const StagePlan& stage : facts.plan.stages)
    blocks.items.push_back(Datum::of_integer(blocks_of(stage, facts.model)));
  json.put("bubble_fraction", Datum::of_number(facts.prediction.bubble_fraction));
  json.put("notices", Datum::of_texts(facts.notices));
  if (facts.device_bytes) {
    json.put("device_memory_bytes", Datum::of_integer(*facts.device_bytes));
    json.put("fits", Datum::of_boolean(fits(facts)));
    json.put("changes_that_fit", facts.changes_that_fit ? Datum::of_texts(*facts.changes_that_fit) : Datum{});
  }
  if (facts.hardware) {
    json.put("hardware", Datum::of_text(facts.hardware->name));
    json.put("hardware_source", Datum::of_text(name_of(facts.hardware->source)));
    put_time(json, facts.time, steps_left(facts));
  }
  json.put("config", parse_toml(to_toml(facts.config), facts.config.file));
  Datum& ranks = json.put("ranks", Datum::of_list());
  for (const RankPrediction& rank : facts.prediction.ranks) ranks.items.push_back(rank_json(rank));
  return json_text(json, 2) + '\n';
}

}  // namespace zt
