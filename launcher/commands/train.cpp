#include <fmt/ranges.h>

#include "checkpoint/run_folder.hpp"
#include "engine/cuda/cuda_device.hpp"
#include "engine/disk_space.hpp"
#include "engine/job.hpp"
#include "engine/training.hpp"
#include "launcher/command.hpp"
#include "launcher/commands/dry_run.hpp"
#include "launcher/process/launch.hpp"
#include "launcher/process/schedulers.hpp"
#include "launcher/process/signals.hpp"
#include "report/dry_run/trace.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

/// What must hold on a node before its ranks allocate anything.
void check_node(const Job& job, const Arguments& arguments, int local_ranks, int restarts) {
  if (job.hardware && job.hardware->cuda != job.cuda()) {
    throw InputError("--hardware: {} describes a {}, and this job would train on a {}; add --dry-run to plan for it",
                     job.hardware->name, job.cuda() ? "CPU" : "GPU", job.cuda() ? "GPU" : "CPU");
  }
  std::optional<std::int64_t> device_bytes;
  if (job.cuda()) device_bytes = survey_cuda().gpus.front().memory_bytes;
  if (const auto stated = stated_device_memory(arguments)) device_bytes = stated;
  check_fits_this_machine(job, local_ranks, device_bytes);
  if (const auto shortage = disk_shortage(job, arguments.has("--fresh") && restarts == 0)) {
    if (shortage->certain) throw InputError("{}", shortage->text);
    log_warning(shortage->text);
  }
}

int run_dry(const Arguments& arguments, JobRequest request) {
  arguments.unknown.raise_if_any();
  request.data_mode = DataMode::inspect;
  if (const auto name = arguments.text("--hardware")) request.hardware = load_hardware(*name);
  const Job job = prepare_job(request);
  check_output_dir(job.config, arguments.has("--fresh"));
  return dry_run(job, {arguments.has("--json"), arguments.text("--trace").value_or(""), stated_device_memory(arguments),
                       arguments.has("--fresh"), request.allowed_changes});
}

TrainingOptions read_options(const Arguments& arguments) {
  std::vector<std::string> words = arguments.words;
  for (std::string& word : words) word = shell_word(word);
  JobNames names = job_names();
  return {.fresh = arguments.has("--fresh"),
          .allowed_changes = arguments.all("--allow-change"),
          .trace = arguments.text("--trace").value_or(""),
          .command = fmt::format("{}", fmt::join(words, " ")),
          .job_names = std::move(names.all),
          .restarted_as = std::move(names.restarted)};
}

int run_training(const Arguments& arguments) {
  Launch launch;
  try {
    launch = decide_launch(arguments);
  } catch (const InputError&) {
    arguments.unknown.raise_if_any();  // A misspelt flag is the likelier cause.
    throw;
  }
  JobRequest request{
      .config = {*arguments.text("--config"), arguments.all("--set"), arguments.all("--unset"), launch.nodes},
      .world_size = launch.world_size(),
      .allowed_changes = arguments.all("--allow-change"),
      .data_mode = DataMode::check};
  if (arguments.has("--dry-run")) return run_dry(arguments, request);
  TrainingOptions options = read_options(arguments);
  if (launch.rank.rank == 0 && launch.started_by != "zerotrain") acknowledge_stop_signals();

  try {
    arguments.unknown.raise_if_any();
    if (arguments.has("--json"))
      throw InputError("--json: it formats a dry-run's report; add --dry-run, or read metrics.jsonl");
    if (const auto name = arguments.text("--hardware")) request.hardware = load_hardware(*name);
    // Only the launch settings are needed yet. Any problem comes up again below, with those of the model and the data.
    Problems deferred;
    const Config config = load_config(request.config, request.world_size, deferred);
    if (!options.trace.empty() && launch.rank.rank == 0) check_trace_file(options.trace, config.run.output_dir);
    apply_config(launch, config);
  } catch (const InputError& error) {
    return refuse_to_start(launch, error);
  }
  if (launch.spawns_ranks()) {
    return run_launcher(launch, [&] {
      const Job job = prepare_job(request);
      check_output_dir(job.config, options.fresh);
      check_node(job, arguments, launch.ranks_per_node, launch.rank.restart_count);
    });
  }
  return run_rank(launch, [&](Session& session) {
    const RankEnvironment& rank = session.environment();
    // Our own launcher has made the slow checks for its node; elsewhere the node's first rank does.
    const bool checks_node = rank.local_rank == 0 && launch.started_by != "zerotrain";
    request.local_world_size = rank.local_world_size;
    if (!checks_node) request.data_mode = DataMode::read;
    const Job job = prepare_job(request);
    if (checks_node) check_node(job, arguments, rank.local_world_size, rank.restart_count);
    options.check_free_memory = [&](std::int64_t bytes) { check_fits_free_memory(job, rank.rank, bytes); };
    return train(job, session, options);
  });
}

}  // namespace

Command train_command() {
  using Kind = Flag::Kind;
  std::vector<Flag> flags{
      {.name = "--config", .kind = Kind::path, .value_name = "FILE", .help = "The run's TOML file", .required = true},
      {.name = "--set", .value_name = "KEY=VALUE", .help = "Override a key, as in zero.stage=3", .repeats = true},
      {.name = "--unset", .value_name = "KEY|TABLE", .help = "Leave out a key or a table of the file", .repeats = true},
      {.name = "--fresh", .kind = Kind::toggle, .help = "Move an earlier run in output_dir aside, and start anew"},
      {.name = "--allow-change",
       .value_name = "KEY",
       .help = "Resume although this key differs from the saved run's",
       .repeats = true},
      {.name = "--dry-run", .kind = Kind::toggle, .help = "Check, verify and predict the job, and start nothing"},
      {.name = "--json", .kind = Kind::toggle, .help = "With --dry-run, print the report as JSON"},
      hardware_flag(),
      {.name = "--device-memory",
       .value_name = "SIZE",
       .help = "Refuse a job that needs more on one rank, as in 80GiB"},
      {.name = "--trace",
       .kind = Kind::path,
       .value_name = "FILE",
       .help = "Write a Perfetto trace of the plan, or of a few steps"},
  };
  for (Flag& flag : launch_flags()) flags.push_back(std::move(flag));
  return {.summary = "Train a language model as a TOML file says",
          .examples =
              "zerotrain --config run.toml\n"
              "zerotrain --config run.toml --nproc-per-node 4 --set zero.stage=3\n"
              "zerotrain --config run.toml --dry-run --nnodes 16 --nproc-per-node 8 --hardware h100",
          .flags = std::move(flags),
          .run = run_training,
          .reports_unknown = true};
}

}  // namespace zt
