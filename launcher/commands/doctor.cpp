#include <algorithm>

#include "config/hardware.hpp"
#include "engine/doctor/examination.hpp"
#include "engine/doctor/job_check.hpp"
#include "engine/doctor/measurement.hpp"
#include "launcher/command.hpp"
#include "launcher/process/launch.hpp"
#include "support/error.hpp"
#include "support/folders.hpp"
#include "support/machine.hpp"
#include "support/printable.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

/// Long enough for NCCL to connect, and short enough to wait for.
constexpr double timeout_seconds = 120;
/// On a CPU. Each takes some hundreds of MiB.
constexpr int most_measuring_ranks = 8;

DeviceChoice choice_of(const Arguments& arguments) {
  const std::string word = arguments.text("--device").value_or("auto");
  if (word == "auto") return DeviceChoice::automatic;
  return word == "cpu" ? DeviceChoice::cpu : DeviceChoice::cuda;
}

/// Rank 0 prints what all ranks found.
int conclude(const Examination& found, Session& session, std::string_view if_sound, std::string_view if_not) {
  if (session.rank() == 0) print_report(fmt::format("{}{}", found.report, found.sound ? if_sound : ""));
  session.barrier();
  if (!found.sound && session.rank() == 0) throw RunError("{}", if_not);
  return exit_finished;
}

/// Only a hardware file is replaced, so that a slip cannot cost a config.
void check_hardware_file(const fs::path& file) {
  if (!is_folder(fs::absolute(file).parent_path()) || is_folder(file))
    throw InputError("--measure: cannot write {}; name a file in a folder that exists", file.string());
  if (std::ranges::count(hardware_names(), lower_case(file.string())) > 0)
    throw InputError("--measure: --hardware {0} means the one that is built in; name the file {0}.toml", file.string());
  std::error_code unreadable;
  if (!is_present(file) || fs::file_size(file, unreadable) == 0) return;
  try {
    load_hardware(fs::absolute(file).string());
  } catch (const InputError&) {
    throw InputError("--measure: {} exists and is no hardware file; name another, or remove it", file.string());
  }
}

int measure(Session& session, bool cuda, const fs::path& file) {
  if (session.rank() == 0) check_hardware_file(file);
  const Measurement measured = measure_hardware(session, cuda);
  if (session.rank() != 0) return exit_finished;
  write_atomically(file, measured.toml);
  print_report(fmt::format("{}Wrote {}; give it to --hardware.\n", measured.report, file.string()));
  return exit_finished;
}

int check_machine(const Arguments& arguments, Launch launch, const CudaSurvey& survey) {
  for (const std::string flag : {"--set", "--unset"}) {
    if (arguments.has(flag)) throw InputError("{}: it changes a job's config; add --config FILE", flag);
  }
  const DeviceChoice choice = choice_of(arguments);
  const std::optional<std::string> file = arguments.text("--measure");
  launch.timeout_seconds = timeout_seconds;
  if (!launch.is_rank()) {
    const bool cuda = uses_cuda(choice, launch.ranks_per_node, survey);
    // A core is slower when its neighbours work too.
    const int cpu_ranks = file ? std::clamp(usable_cores(), 2, most_measuring_ranks) : 2;
    if (launch.ranks_per_node == 0) launch.ranks_per_node = cuda ? static_cast<int>(survey.gpus.size()) : cpu_ranks;
    launch.kind = Launch::Kind::launcher_from_flag;
    return run_launcher(launch, [&] {
      if (file && launch.node_rank <= 0) check_hardware_file(*file);
    });
  }
  return run_rank(launch, [&](Session& session) {
    const bool cuda = uses_cuda(choice, session.environment().local_world_size, survey);
    if (file) return measure(session, cuda, *file);
    return conclude(examine(session, cuda), session, "This machine is sound.\n",
                    "not every check passed; see FAILED in the report");
  });
}

int check_job(const Arguments& arguments, Launch launch, const CudaSurvey& survey) {
  JobRequest request{
      .config = {*arguments.text("--config"), arguments.all("--set"), arguments.all("--unset"), launch.nodes},
      .world_size = launch.world_size()};
  if (const auto device = arguments.text("--device")) request.config.sets.push_back("run.device=" + *device);
  // Its data is only inspected, but its devices must be there.
  const auto prepare = [&](int local_ranks) {
    Job job = prepare_job(request);
    uses_cuda(job.config.run.device, local_ranks, survey);
    return job;
  };
  Problems deferred;
  apply_config(launch, load_config(request.config, request.world_size, deferred));
  launch.timeout_seconds = std::min(launch.timeout_seconds, timeout_seconds);
  if (launch.spawns_ranks()) return run_launcher(launch, [&] { prepare(launch.ranks_per_node); });
  return run_rank(launch, [&](Session& session) {
    return conclude(examine_job(prepare(session.environment().local_world_size), session), session,
                    "This job trains what one plain process does.\n",
                    "this job does not train what one plain process does; see FAILED in the report. `zerotrain doctor` "
                    "checks the kernels and the links, and --set shows which switch matters");
  });
}

int run_doctor(const Arguments& arguments) {
  if (arguments.has("--measure") && arguments.has("--config"))
    throw InputError("--measure: it measures the machine, and no job; leave out --config");
  const Launch launch = decide_launch(arguments);
  const CudaSurvey survey = survey_cuda();
  if (launch.started_by != "zerotrain" && launch.rank.rank == 0) print_report(describe_machine(survey));
  return (arguments.has("--config") ? check_job : check_machine)(arguments, launch, survey);
}

}  // namespace

Command doctor_command() {
  std::vector<Flag> flags{
      {.name = "--config",
       .kind = Flag::Kind::path,
       .value_name = "FILE",
       .help = "Check this job: train it shrunken, beside one plain process"},
      {.name = "--set", .value_name = "KEY=VALUE", .help = "With --config, override a key", .repeats = true},
      {.name = "--unset",
       .value_name = "KEY|TABLE",
       .help = "With --config, leave out a key or a table",
       .repeats = true},
      {.name = "--measure",
       .kind = Flag::Kind::path,
       .value_name = "FILE",
       .help = "Instead, time the products, memory and links, and write a file for --hardware"},
      {.name = "--device",
       .value_name = "NAME",
       .help = "What to check, as run.device; by default every GPU, or else the CPU",
       .choices = {"auto", "cpu", "cuda"}}};
  for (Flag& flag : launch_flags()) flags.push_back(std::move(flag));
  return {.name = "doctor",
          .summary = "Check this machine's kernels and links, or a job on it",
          .examples =
              "zerotrain doctor\n"
              "zerotrain doctor --config run.toml\n"
              "zerotrain doctor --measure here.toml\n"
              "zerotrain doctor --nnodes 2 --node-rank 0 --master-addr node0 --nproc-per-node 8",
          .flags = std::move(flags),
          .run = run_doctor};
}

}  // namespace zt
