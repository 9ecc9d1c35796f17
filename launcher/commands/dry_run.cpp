#include "launcher/commands/dry_run.hpp"

#include <fmt/ranges.h>

#include <charconv>
#include <cmath>

#include "checkpoint/checkpoint.hpp"
#include "config/lr_schedule.hpp"
#include "engine/cuda/cuda_device.hpp"
#include "engine/disk_space.hpp"
#include "engine/fitting.hpp"
#include "engine/run_start.hpp"
#include "engine/verdict.hpp"
#include "report/dry_run/report.hpp"
#include "report/dry_run/trace.hpp"
#include "support/files.hpp"
#include "support/log.hpp"
#include "support/machine.hpp"
#include "support/printable.hpp"
#include "support/text.hpp"
#include "support/wording.hpp"

namespace zt {
namespace {

/// 80 GiB for "80GiB" and "80G", as memory is sold; 80 x 10^9 for "80GB".
std::optional<double> unit_bytes(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const std::size_t prefix = std::string_view("kmgt").find(unit.front());
  const std::string_view rest = unit.substr(1);
  if (prefix == std::string_view::npos || !(rest.empty() || rest == "i" || rest == "ib" || rest == "b"))
    return std::nullopt;
  return std::pow(rest == "b" ? 1000.0 : 1024.0, static_cast<double>(prefix + 1));
}

std::string advice_within(const Job& job, const MemoryLimits& limits) {
  const LayoutQuestion question = question_for(job, job.plan.mesh.world_size(), limits);
  return fit_advice(question, find_layouts(question));
}

[[noreturn]] void refuse_device(const Job& job, std::int64_t peak_bytes, std::int64_t device_bytes,
                                const std::string& advice) {
  throw InputError("{}: the job does not fit: a rank needs {}{}, and its device has {}; {}", job.config.file,
                   format_bytes(peak_bytes), job.cuda() ? " with the GPU's overhead" : "", format_bytes(device_bytes),
                   advice);
}

/// Of a job that is about to run on this machine.
MemoryLimits limits_here(std::optional<std::int64_t> device_bytes) {
  const std::optional<MachineMemory> machine = machine_memory();
  return {device_bytes, machine ? std::optional(machine->limit_bytes) : std::nullopt};
}

/// Whether a variant of the job fits, if it is known what it has to fit.
std::optional<bool> would_fit(const Job& job, const Prediction& variant, std::optional<std::int64_t> device_bytes) {
  if (device_bytes) return largest_device_need(variant) <= *device_bytes;
  const int ranks = job.plan.mesh.world_size();
  const std::optional<MachineMemory> machine = machine_memory();
  if (job.cuda() || !machine || job.config.launch.nproc_per_node != ranks) return std::nullopt;
  return largest_host_need(variant, ranks, false) <= machine->limit_bytes;
}

/// Says what ZeRO-2 and 3 pay on the wire for their memory, unless the job needs that memory.
void add_lower_stage_notice(const Job& job, DryRunFacts& facts) {
  const int stage = job.config.zero.stage;
  if (stage < 2 || job.plan.mesh.size({Axis::shard}) == 1) return;
  Config lower = job.config;
  for (lower.zero.stage = 1; lower.zero.stage < stage; ++lower.zero.stage) {
    const Prediction other = predict_variant(job, lower);
    const std::optional<bool> fits = would_fit(job, other, facts.device_bytes);
    if (!fits.value_or(true) || most_bytes_sent(other) >= most_bytes_sent(facts.prediction)) continue;
    facts.notices.push_back(
        fmt::format("a lower stage would fit{}: ZeRO-{} peaks at {}, and sends {} a step rather than {}",
                    fits ? "" : " a large enough device", lower.zero.stage, format_bytes(largest_device_need(other)),
                    format_bytes(most_bytes_sent(other)), format_bytes(most_bytes_sent(facts.prediction))));
    return;
  }
}

/// Says what keeping each copy of the state within a node would save between the nodes, unless it does not fit.
void add_shard_size_notice(const Job& job, DryRunFacts& facts) {
  const int per_node = job.config.launch.nproc_per_node / job.config.parallel.size();
  const int shards = job.plan.mesh.size({Axis::shard});
  if (job.config.is_set("zero.shard_size") || per_node <= 1 || shards <= per_node || shards % per_node != 0) return;
  if (per_node * job.config.parallel.context % job.config.parallel.expert != 0) return;
  Config hybrid = job.config;
  hybrid.zero.shard_size = per_node;
  const Prediction other = predict_variant(job, hybrid);
  if (!would_fit(job, other, facts.device_bytes).value_or(true)) return;
  facts.notices.push_back(
      fmt::format("zero.shard_size = {} peaks at {}, and sends {} a step to other nodes rather than {}", per_node,
                  format_bytes(largest_device_need(other)), format_bytes(most_bytes_between_nodes(other)),
                  format_bytes(most_bytes_between_nodes(facts.prediction))));
}

void add_bucket_notice(const Job& job, DryRunFacts& facts) {
  const std::optional<BucketAdvice> advice = advise_bucket_size(job, job.config, [&](const Prediction& other) {
    return would_fit(job, other, facts.device_bytes).value_or(true);
  });
  if (!advice) return;
  facts.notices.push_back(fmt::format(
      "a step takes {} collectives, each small for {} ranks; zero.reduce_bucket_size = {} takes {}, and peaks at {}",
      most_collectives(facts.prediction), job.plan.mesh.data_ranks() * job.config.parallel.context, advice->size,
      most_collectives(advice->prediction), format_bytes(largest_device_need(advice->prediction))));
}

void add_host_notice(const Job& job, const MemoryLimits& limits, DryRunFacts& facts) {
  const std::int64_t bytes = largest_host_need(facts.prediction, job.config.launch.nproc_per_node, job.cuda());
  if (!job.hardware || !limits.node_bytes || bytes <= *limits.node_bytes) return;
  facts.notices.push_back(fmt::format("a node needs {} of host memory, and {} gives its ranks {}", format_bytes(bytes),
                                      job.hardware->name, format_bytes(*limits.node_bytes)));
}

/// A job that is planned for other machines will have another disk.
void add_disk_notice(const Job& job, bool fresh, DryRunFacts& facts) {
  if (job.config.launch.nproc_per_node != job.plan.mesh.world_size()) return;
  if (job.cuda() && survey_cuda().gpus.empty()) return;
  if (const auto shortage = disk_shortage(job, fresh)) facts.notices.push_back(shortage->text);
}

/// What the real run would make of the checkpoints in output_dir, judging by the newest one's manifest. If it would
/// resume, that one becomes `start`.
std::optional<std::string> resume_notice(const Job& job, const std::vector<std::string>& allowed_changes,
                                         std::optional<Checkpoint>& start) {
  const fs::path& folder = job.config.run.output_dir;
  const std::vector<std::int64_t> steps = checkpoint_steps(folder);
  if (steps.empty()) return std::nullopt;
  std::vector<std::string> differences;
  try {
    const Checkpoint newest(checkpoint_folder(folder, steps.back()));
    const Config saved = load_saved_config(newest.run().config_toml, newest.folder().string());
    for (const Change& change : resume_conflicts(saved, job.config, allowed_changes)) {
      differences.push_back(fmt::format("{} is {} there and {} here", change.key, change.saved, change.now));
    }
    if (differences.empty()) {
      check_schedule(job, newest, "zerotrain --config " + shell_word(job.config.file));
      start = newest;
    }
  } catch (const InputError& error) {
    return fmt::format("a real run would not resume from the newest checkpoint: {}", error.what());
  }
  if (!differences.empty()) {
    return fmt::format(
        "a real run would be refused, since output_dir holds another run ({}); choose a new run.output_dir, or add "
        "--fresh or --allow-change KEY",
        fmt::join(differences, ", "));
  }
  return fmt::format("output_dir holds this run at step {}, {}; --fresh starts anew", steps.back(),
                     steps.back() < job.last_step && !is_out_of_patience(job.config, start->state())
                         ? "and it would resume from there"
                         : "so no step is left to do");
}

/// What checkpoint.from names. Its shards are read only if the manifest that comes first is of no use.
Checkpoint starting_checkpoint(const fs::path& named) {
  try {
    const std::vector<std::int64_t> steps = checkpoint_steps(named);
    return Checkpoint(steps.empty() ? named : checkpoint_folder(named, steps.back()));
  } catch (const InputError&) {
    return open_checkpoint(named);
  }
}

void add_start(const Job& job, const DryRunOptions& options, DryRunFacts& facts) {
  std::optional<Checkpoint> start;
  const auto notice = options.fresh ? std::nullopt : resume_notice(job, options.allowed_changes, start);
  if (notice) {
    facts.notices.push_back(*notice);
  } else if (!job.config.checkpoint.from.empty()) {
    start = starting_checkpoint(job.config.checkpoint.from);
    check_start(job, *start, false);
    facts.notices.push_back(fmt::format("the run would go on from step {} of checkpoint.from", start->state().step));
  }
  const ModelSource& source = job.source;
  if (!source.folder.empty()) facts.weights_from = short_path(source.base_name).string();
  if (!source.adapter.empty()) facts.weights_from += " with the adapter " + short_path(job.config.model.from).string();
  if (start) {
    facts.weights_from = "the checkpoint " + short_path(start->folder()).string();
    std::ranges::copy(changes_of_meaning(job, *start), std::back_inserter(facts.notices));
    facts.first_step = std::min(start->state().step + 1, job.last_step);
  }
  const Rates rates = decide_rates(job, start ? &*start : nullptr, notice.has_value());
  facts.notices.insert(facts.notices.end(), rates.notices.begin(), rates.notices.end());
  facts.first_lr = learning_rate(job.config, facts.first_step, rates.schedule_steps);
  facts.last_lr = learning_rate(job.config, job.last_step, rates.schedule_steps);
}

DryRunFacts facts_of(const Job& job) {
  const ParameterCount count = count_parameters(job.model.parameters);
  return {.config = job.config,
          .model = job.profile(),
          .plan = job.plan,
          .prediction = predict(job.plan, job.config, job.profile(), job.cuda()),
          .cuda = job.cuda(),
          .model_type = job.model.type,
          .parameters = count.all,
          .trainable_parameters = count.trainable,
          .steps = job.last_step,
          .samples = job.data.train->samples(),
          .samples_estimated = job.data.train->summary().estimated,
          .validation_samples = job.data.validation ? job.data.validation->samples() : 0,
          .notices = job.notices};
}

}  // namespace

std::optional<BucketAdvice> advise_bucket_size(const Job& job, const Config& config, const Fits& fits) {
  constexpr std::int64_t least_parameters = 4'000'000;
  Config larger = config;
  const std::int64_t replicas =
      std::int64_t{config.parallel.context} *
      (config.zero.shard_size > 0 ? config.zero.shard_size : job.plan.mesh.world_size() / config.ranks_per_replica());
  std::int64_t& size = larger.zero.reduce_bucket_size;
  size = bucket_size_for(replicas);
  if (size < 2 * config.zero.reduce_bucket_size || count_parameters(job.model.parameters).all < least_parameters) {
    return std::nullopt;
  }
  const std::int64_t now = most_collectives(predict_variant(job, config));
  for (; size >= 2 * config.zero.reduce_bucket_size; size /= 2) {
    Prediction prediction = predict_variant(job, larger);
    if (3 * most_collectives(prediction) > 2 * now) break;
    if (fits(prediction)) return BucketAdvice{size, std::move(prediction)};
  }
  return std::nullopt;
}

Flag hardware_flag() {
  return {.name = "--hardware",
          .kind = Flag::Kind::path,
          .value_name = "NAME|FILE",
          .help = fmt::format("Predict the time on {}, or a file from doctor --measure",
                              fmt::join(hardware_names(), ", "))};
}

std::optional<std::int64_t> stated_device_memory(const Arguments& arguments) {
  const std::optional<std::string> stated = arguments.text("--device-memory");
  if (!stated) return std::nullopt;
  const std::string_view text = *stated;
  constexpr double most_bytes = 0x1p60;
  double amount = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), amount).ptr;
  std::string unit = lower_case(text.substr(end - text.data()));
  std::erase(unit, ' ');
  const double bytes = amount * unit_bytes(unit).value_or(0);
  if (bytes >= 1 && bytes <= most_bytes) return static_cast<std::int64_t>(bytes);
  throw InputError("--device-memory: {} is not an amount of memory; give one such as 80GiB, 24GB or 512MiB",
                   shell_word(text));
}

int dry_run(const Job& job, const DryRunOptions& options) {
  DryRunFacts facts = facts_of(job);
  add_start(job, options, facts);
  const MemoryLimits limits = limits_for(job, options.device_bytes);
  if (options.device_bytes || job.hardware) facts.device_bytes = limits.device_bytes;
  facts.hardware = job.hardware;
  if (job.hardware) facts.time = simulate(job.plan, job.config, job.profile(), *job.hardware);
  if (!options.trace.empty()) {
    check_trace_file(options.trace, job.config.run.output_dir);
    write_trace(options.trace, trace_of_plan(job.plan, job.config, job.profile(), hardware_for(job)));
    log_info(fmt::format("wrote the planned step to {}; Perfetto opens it", options.trace.string()));
  }
  const std::int64_t peak_bytes = largest_device_need(facts.prediction);
  const std::int64_t device_bytes = facts.device_bytes.value_or(peak_bytes);
  std::string advice;
  if (peak_bytes > device_bytes) {
    const LayoutQuestion question = question_for(job, job.plan.mesh.world_size(), limits);
    const LayoutAnswer answer = find_layouts(question);
    if (!answer.layouts.empty()) facts.changes_that_fit = answer.layouts.front().sets;
    advice = fit_advice(question, answer);
  } else {
    add_lower_stage_notice(job, facts);
    add_shard_size_notice(job, facts);
    add_bucket_notice(job, facts);
  }
  if (!facts.device_bytes && would_fit(job, facts.prediction, std::nullopt) == false) {
    facts.notices.push_back(
        fmt::format("the ranks need {} in all, which is more memory than this machine has",
                    format_bytes(largest_host_need(facts.prediction, job.plan.mesh.world_size(), false))));
  }
  add_host_notice(job, limits, facts);
  add_disk_notice(job, options.fresh, facts);
  if (options.json) fmt::print("{}", dry_run_json(facts));
  // Either comes before the error, where both go to one file.
  print_report(options.json ? "" : dry_run_text(facts));
  if (peak_bytes > device_bytes) refuse_device(job, peak_bytes, device_bytes, advice);
  return exit_finished;
}

void check_fits_free_memory(const Job& job, int rank, std::int64_t free_bytes) {
  const RankPrediction own = predict(job.plan, job.config, job.profile(), job.cuda()).ranks.at(rank);
  const std::int64_t bytes = own.peak_tensor_bytes + own.late_overhead_bytes;
  if (bytes <= free_bytes) return;
  throw InputError(
      "{}: the job does not fit: rank {} needs {}, and its GPU has only {} free; see in nvidia-smi whether another "
      "process uses it. Otherwise, {}",
      job.config.file, rank, format_bytes(bytes), format_bytes(free_bytes),
      advice_within(job, limits_here(free_bytes + own.overhead_bytes - own.late_overhead_bytes)));
}

void check_fits_this_machine(const Job& job, int local_ranks, std::optional<std::int64_t> device_bytes) {
  const Prediction prediction = predict(job.plan, job.config, job.profile(), job.cuda());
  if (device_bytes && largest_device_need(prediction) > *device_bytes) {
    refuse_device(job, largest_device_need(prediction), *device_bytes, advice_within(job, limits_here(device_bytes)));
  }
  const std::optional<MachineMemory> machine = machine_memory();
  const std::int64_t bytes = largest_host_need(prediction, local_ranks, job.cuda());
  if (!machine || bytes <= machine->available_bytes) return;
  // What other programs hold now they may give back, so that is no reason to refuse.
  if (bytes <= machine->limit_bytes) {
    log_warning(fmt::format("the job needs {} of memory, and other programs leave only {} free", format_bytes(bytes),
                            format_bytes(machine->available_bytes)));
    return;
  }
  throw InputError("{}: the job does not fit: it needs {} of memory on this machine, which {} {}; {}", job.config.file,
                   format_bytes(bytes), machine->limited_by_cgroup ? "limits its cgroup to" : "has",
                   format_bytes(machine->limit_bytes), advice_within(job, limits_here(device_bytes)));
}

}  // namespace zt
