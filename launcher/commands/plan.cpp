#include "engine/fitting.hpp"
#include "launcher/command.hpp"
#include "launcher/commands/dry_run.hpp"
#include "launcher/process/launch.hpp"
#include "report/layouts/listing.hpp"
#include "support/printable.hpp"
#include "support/wording.hpp"

namespace zt {
namespace {

constexpr std::size_t most_layouts = 10;

int run_plan(Arguments arguments) {
  arguments.values["--dry-run"];  // No rank starts, so the launch flags only say how many there are.
  const Launch launch = decide_launch(arguments);
  const Job job = prepare_job(
      {.config = {*arguments.text("--config"), arguments.all("--set"), arguments.all("--unset"), launch.nodes, true},
       .world_size = launch.world_size(),
       .hardware = load_hardware(*arguments.text("--hardware"))});
  const Config& config = job.config;
  const int world_size = launch.nodes * config.launch.nproc_per_node;
  const LayoutQuestion question = question_for(job, world_size, limits_for(job, stated_device_memory(arguments)),
                                               {.most_layouts = most_layouts, .cost_of_change = 0});
  const LayoutAnswer answer = find_layouts(question);
  if (arguments.has("--json")) {
    fmt::print("{}", layouts_json(question, answer, job.last_step));
    print_report("");
  } else if (!answer.layouts.empty()) {
    print_report(layouts_text(question, answer, job.last_step));
  }
  if (!answer.layouts.empty()) return exit_finished;
  if (!answer.least_device_bytes) {
    throw InputError(
        "{}: no layout shares out this model and a batch of {} among {}; change the ranks, or batch.global_size",
        config.file, counted(config.batch.global_size, "row"), counted(world_size, "rank"));
  }
  throw InputError("{}: the job does not fit: {}", config.file, fit_advice(question, answer));
}

}  // namespace

Command plan_command() {
  using Kind = Flag::Kind;
  std::vector<Flag> flags{
      {.name = "--config", .kind = Kind::path, .value_name = "FILE", .help = "The run's TOML file", .required = true},
      hardware_flag(),
      {.name = "--device-memory", .value_name = "SIZE", .help = "The most that a rank may take, if not the hardware's"},
      {.name = "--set", .value_name = "KEY=VALUE", .help = "Override a key", .repeats = true},
      {.name = "--unset", .value_name = "KEY|TABLE", .help = "Leave out a key or a table", .repeats = true},
      {.name = "--json", .kind = Kind::toggle, .help = "Print the layouts as JSON"}};
  flags[1].required = true;
  for (Flag& flag : launch_flags()) flags.push_back(std::move(flag));
  return {.name = "plan",
          .summary = "List the layouts under which a job fits, fastest first",
          .examples = "zerotrain plan --config run.toml --hardware h100 --nnodes 16 --nproc-per-node 8",
          .flags = std::move(flags),
          .run = run_plan};
}

}  // namespace zt
