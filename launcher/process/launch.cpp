// Turns the launch flags and the environment into a Launch.

#include "launcher/process/launch.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "comm/rendezvous/network.hpp"
#include "config/config.hpp"
#include "engine/cuda/cuda_device.hpp"
#include "launcher/process/children.hpp"
#include "launcher/process/schedulers.hpp"
#include "support/error.hpp"
#include "support/machine.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

constexpr int ranks_limit = 1 << 20;
constexpr int ranks_per_node_limit = 4096;
constexpr int last_port = 65535;
constexpr int static_port = 29500;
constexpr int c10d_port = 29400;

/// The launch flags that were given, read and checked one by one.
struct Given {
  std::optional<int> ranks_per_node;
  std::optional<int> nodes;
  std::optional<int> node_rank;
  std::optional<int> max_restarts;
  std::optional<std::string> host;
  std::optional<int> port;
  bool c10d = false;
  bool standalone = false;
};

std::optional<int> number_flag(const Arguments& arguments, const std::string& name, int least, int most) {
  const std::optional<std::string> text = arguments.text(name);
  return text ? std::optional(whole_number(name, *text, least, most)) : std::nullopt;
}

std::optional<int> read_ranks_per_node(const Arguments& arguments) {
  const std::optional<std::string> text = arguments.text("--nproc-per-node");
  if (text == "cpu") return usable_cores();
  if (text == "gpu" || text == "auto") {
    const CudaSurvey survey = survey_cuda();
    if (!survey.gpus.empty()) return static_cast<int>(survey.gpus.size());
    if (text == "auto") return usable_cores();
    throw InputError(
        "--nproc-per-node gpu: there is no usable GPU here; give a number, cpu or auto, or see "
        "zerotrain doctor");
  }
  try {
    return number_flag(arguments, "--nproc-per-node", 1, ranks_per_node_limit);
  } catch (const InputError& error) {
    throw InputError("{}, nor gpu, cpu or auto", error.what());
  }
}

/// The same job under torchrun: the launch flags go before the program, and the rest after it.
std::string as_torchrun_command(const Arguments& arguments) {
  std::vector<std::string> torchrun{"torchrun", "--no-python"};
  std::vector<std::string> program;
  const std::vector<Flag> flags = launch_flags();
  bool is_value = false;
  for (const std::string& word : arguments.words) {
    std::string name = word.substr(0, word.find('='));
    std::ranges::replace(name, '_', '-');
    const auto flag = std::ranges::find(flags, name, &Flag::name);
    (is_value || flag != flags.end() ? torchrun : program).push_back(shell_word(word));
    is_value = !is_value && flag != flags.end() && flag->kind != Flag::Kind::toggle && name.size() == word.size();
  }
  if (!arguments.has("--rdzv-backend")) torchrun.emplace_back("--rdzv-backend c10d");
  if (!arguments.has("--rdzv-endpoint")) torchrun.emplace_back("--rdzv-endpoint HOST:29400");
  return fmt::format("{} {}", fmt::join(torchrun, " "), fmt::join(program, " "));
}

std::optional<int> read_nodes(const Arguments& arguments) {
  const std::optional<std::string> text = arguments.text("--nnodes");
  if (!text) return std::nullopt;
  const std::size_t colon = text->find(':');
  const int nodes = whole_number("--nnodes", text->substr(0, colon), 1, ranks_limit);
  if (colon == std::string::npos || whole_number("--nnodes", text->substr(colon + 1), 1, ranks_limit) == nodes) {
    return nodes;
  }
  throw InputError("--nnodes {}: an elastic MIN:MAX is not supported; give one number, or let torchrun do it:\n  {}",
                   *text, as_torchrun_command(arguments));
}

/// HOST, HOST:PORT, [IPV6] or [IPV6]:PORT.
void read_endpoint(const std::string& text, Given& given) {
  const std::size_t host_end = text.starts_with('[') ? text.find(']') + 1 : std::min(text.find(':'), text.size());
  if (host_end == 0 || (host_end < text.size() && text[host_end] != ':')) {
    throw InputError("--rdzv-endpoint: {} is not HOST, HOST:PORT or [IPV6]:PORT", shell_word(text));
  }
  const std::string host = text.starts_with('[') ? text.substr(1, host_end - 2) : text.substr(0, host_end);
  std::optional<int> port = given.port;
  if (host_end < text.size()) port = whole_number("--rdzv-endpoint's port", text.substr(host_end + 1), 0, last_port);
  if (given.host.value_or(host) != host || (given.port && given.port != port)) {
    throw InputError("--rdzv-endpoint {} disagrees with --master-addr or --master-port; give one of the two forms",
                     text);
  }
  given.host = host;
  given.port = port;
}

Given read_flags(const Arguments& arguments) {
  Given given{.ranks_per_node = read_ranks_per_node(arguments),
              .nodes = read_nodes(arguments),
              .node_rank = number_flag(arguments, "--node-rank", 0, ranks_limit),
              .max_restarts = number_flag(arguments, "--max-restarts", 0, ranks_limit),
              .host = arguments.text("--master-addr"),
              .port = number_flag(arguments, "--master-port", 0, last_port),
              .c10d = arguments.text("--rdzv-backend") == "c10d",
              .standalone = arguments.has("--standalone")};
  if (given.host == "") throw InputError("--master-addr: the address is empty; give node 0's name or address");
  if (const auto endpoint = arguments.text("--rdzv-endpoint")) read_endpoint(*endpoint, given);
  if (given.standalone && given.nodes.value_or(1) > 1) {
    throw InputError("--standalone means one node, but --nnodes is {}; leave out one of them", given.nodes.value_or(1));
  }
  if (std::int64_t{given.nodes.value_or(1)} * given.ranks_per_node.value_or(1) > ranks_limit) {
    throw InputError("--nnodes x --nproc-per-node is above the limit of {} ranks", ranks_limit);
  }
  return given;
}

std::optional<int> port_variable() {
  const std::optional<std::string> text = environment_variable("MASTER_PORT");
  return text ? std::optional(whole_number("MASTER_PORT", *text, 1, last_port)) : std::nullopt;
}

/// For processes that must find each other: a flag decides, then a variable, then the scheduler.
void choose_master(const Given& given, const std::optional<std::string>& fallback_host, Launch& launch) {
  const std::optional<SlurmJob> slurm = find_slurm_job();
  std::optional<std::string> host = given.host ? given.host : environment_variable("MASTER_ADDR");
  if (!host && launch.rank.local_world_size == launch.rank.world_size) host = loopback_address;
  if (!host && slurm) host = slurm->first_host;
  if (!host) host = fallback_host;
  if (!host) throw InputError("the ranks do not know where to meet; set MASTER_ADDR or --master-addr to rank 0's host");
  launch.rank.master_address = *host;
  const std::optional<int> port = given.port ? given.port : port_variable();
  launch.rank.master_port = port.value_or(port_of_job().value_or(given.c10d ? c10d_port : static_port));
  if (given.c10d && given.host && !given.port) launch.rank.master_port = c10d_port;
  if (launch.rank.master_port == 0) {
    throw InputError("port 0 takes any free port, which the other processes cannot know; give a port");
  }
}

template <class T>
void check_agrees(Problems& problems, std::string_view flag, const std::optional<T>& given,
                  const std::optional<T>& actual, std::string_view source) {
  if (!given || !actual || given == actual) return;
  problems.add(
      fmt::format("{} {}", flag, *given),
      fmt::format("this process is one rank, and {} is {}; leave out the flag, or unset RANK and WORLD_SIZE to "
                  "launch ranks",
                  source, *actual));
}

void check_flags_of_rank(const Arguments& arguments, const Given& given, Launch& launch) {
  const RankEnvironment& rank = launch.rank;
  Problems problems;
  std::optional<int> local = rank.local_world_size > 0 ? std::optional(rank.local_world_size) : std::nullopt;
  check_agrees(problems, "--nproc-per-node", given.ranks_per_node, local, "the number of ranks on its node");
  if (!local && given.ranks_per_node) {
    const int nodes = given.nodes.value_or(1);
    check_agrees<int>(problems, "--nproc-per-node x --nnodes =", *given.ranks_per_node * nodes, rank.world_size,
                      "WORLD_SIZE");
    local = given.ranks_per_node;
  }
  if (!local && given.nodes) local = std::max(rank.world_size / *given.nodes, 1);
  const int per_node = local.value_or(rank.world_size);
  const int nodes = number_variable("GROUP_WORLD_SIZE").value_or((rank.world_size + per_node - 1) / per_node);
  check_agrees<int>(problems, "--nnodes", given.nodes, nodes, "by WORLD_SIZE the number of nodes");
  check_agrees<int>(problems, "--standalone, for nodes =", given.standalone ? std::optional(1) : std::nullopt, nodes,
                    "the number of nodes");
  check_agrees<int>(problems, "--node-rank", given.node_rank,
                    number_variable("GROUP_RANK").value_or(rank.rank / per_node), "by RANK its node");
  check_agrees<int>(problems, "--max-restarts", given.max_restarts,
                    number_variable("TORCHELASTIC_MAX_RESTARTS").value_or(0), "the number of restarts it can get");
  check_agrees(problems, "--master-addr", given.host, environment_variable("MASTER_ADDR"), "MASTER_ADDR");
  check_agrees(problems, "--master-port", given.port, port_variable(), "MASTER_PORT");
  check_agrees(problems, "--rdzv-id", arguments.text("--rdzv-id"), environment_variable("TORCHELASTIC_RUN_ID"),
               "TORCHELASTIC_RUN_ID");
  problems.raise_if_any();
  for (const char* flag : {"--rdzv-backend", "--rdzv-id"}) {
    if (arguments.has(flag)) launch.notices.push_back(fmt::format("{} has no effect on a single rank", flag));
  }
}

void become_rank(const Arguments& arguments, const Given& given, Launch& launch) {
  RankEnvironment& rank = launch.rank;
  if (rank.rank >= rank.world_size || rank.world_size > ranks_limit) {
    throw InputError("RANK is {} and WORLD_SIZE is {}; ranks count from 0 to WORLD_SIZE - 1, which is below {}",
                     rank.rank, rank.world_size, ranks_limit);
  }
  if (rank.local_world_size > rank.world_size ||
      (rank.local_world_size > 0 && rank.local_rank >= rank.local_world_size)) {
    throw InputError("LOCAL_RANK is {}, LOCAL_WORLD_SIZE {} and WORLD_SIZE {}; each must be within the next",
                     rank.local_rank, rank.local_world_size, rank.world_size);
  }
  if (rank.local_world_size > 0 && rank.local_rank < 0) rank.local_rank = rank.rank % rank.local_world_size;
  check_flags_of_rank(arguments, given, launch);
  if (rank.world_size > 1) choose_master(given, std::nullopt, launch);
}

void become_launcher(const Arguments& arguments, const Given& given, Launch& launch) {
  const bool follows_slurm = !given.standalone && !in_interactive_shell() && (given.ranks_per_node || given.nodes);
  const std::optional<SlurmJob> slurm = follows_slurm ? find_slurm_job() : std::nullopt;
  launch.nodes = given.nodes.value_or(slurm ? slurm->nodes : 1);
  launch.node_rank = given.node_rank.value_or(slurm && launch.nodes > 1 ? slurm->node_rank : 0);
  launch.max_restarts = given.max_restarts.value_or(0);
  launch.job_id = arguments.text("--rdzv-id").value_or("");
  if (given.c10d && given.node_rank) {
    launch.notices.emplace_back("--node-rank has no effect: with --rdzv-backend c10d, nodes are numbered on arrival");
  } else if (launch.node_rank >= launch.nodes) {
    throw InputError("--node-rank {} is not below --nnodes {}; nodes count from 0", launch.node_rank, launch.nodes);
  }
  if (launch.nodes > 1) {
    if (given.c10d) launch.node_rank = -1;
    choose_master(given, std::string(loopback_address), launch);
    return;
  }
  launch.node_rank = 0;
  launch.rank.master_port = given.port.value_or(0);
  if (given.host && !is_loopback(*given.host)) {
    launch.notices.push_back(
        fmt::format("{} is not used: one node's ranks meet on loopback; set --nnodes", *given.host));
  }
}

bool read_rank_variables(Launch& launch) {
  if (!environment_variable("RANK") || !environment_variable("WORLD_SIZE")) return false;
  // Kubeflow sets both for a node that is to run torchrun.
  if (environment_variable("PET_NNODES") && !environment_variable("LOCAL_RANK")) return false;
  launch.kind = Launch::Kind::rank_from_variables;
  RankEnvironment& rank = launch.rank;
  rank.rank = number_variable("RANK").value_or(0);
  rank.world_size = number_variable("WORLD_SIZE", 1).value_or(1);
  rank.local_rank = number_variable("LOCAL_RANK").value_or(-1);
  rank.local_world_size = number_variable("LOCAL_WORLD_SIZE", 1).value_or(0);
  rank.restart_count += number_variable("TORCHELASTIC_RESTART_COUNT").value_or(0);
  rank.store_exists = environment_variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
  if (environment_variable("TORCHELASTIC_RUN_ID")) launch.started_by = "torchrun";
  if (environment_variable(report_variable)) launch.started_by = "zerotrain";
  return true;
}

void decide_without_rank_variables(const Arguments& arguments, Launch& launch) {
  const Given given = read_flags(arguments);
  launch.kind = given.ranks_per_node ? Launch::Kind::launcher_from_flag : Launch::Kind::launcher_from_file;
  launch.ranks_per_node = given.ranks_per_node.value_or(0);
  if (arguments.has("--dry-run")) {
    launch.nodes = given.nodes.value_or(1);
  } else if (const auto task = given.ranks_per_node ? std::nullopt : find_scheduler_task()) {
    launch.kind = Launch::Kind::rank_from_scheduler;
    launch.started_by = task->started_by;
    launch.rank.rank = task->rank;
    launch.rank.world_size = task->world_size;
    launch.rank.local_rank = task->local_rank;
    launch.rank.local_world_size = task->local_world_size;
    become_rank(arguments, given, launch);
  } else {
    become_launcher(arguments, given, launch);
  }
}

}  // namespace

Launch decide_launch(const Arguments& arguments) {
  Launch launch{.words = arguments.words};
  // A requeued SLURM job runs its command again, --fresh and all.
  launch.rank.restart_count = number_variable("SLURM_RESTART_COUNT").value_or(0);
  Arguments own;
  if (!arguments.has("--dry-run") && read_rank_variables(launch)) {
    // A rank inherits its launcher's variables, and from ours the flags too. The launcher has already obeyed them.
    if (launch.started_by != "zerotrain") own = arguments;
    become_rank(own, read_flags(own), launch);
  } else {
    std::vector<std::string> used;
    own = with_variables(arguments, used);
    const std::string variables = fmt::format("as torchrun does, the launcher reads {}", fmt::join(used, " "));
    if (!used.empty()) launch.notices.push_back(variables);
    try {
      decide_without_rank_variables(own, launch);
    } catch (const InputError& error) {
      throw InputError("{}{}", error.what(), used.empty() ? "" : "\n" + variables);
    }
  }
  launch.meeting_seconds = meeting_seconds(own);
  std::ranges::move(idle_flag_notices(own), std::back_inserter(launch.notices));
  return launch;
}

void apply_config(Launch& launch, const Config& config) {
  if (launch.kind == Launch::Kind::launcher_from_file) launch.ranks_per_node = config.launch.nproc_per_node;
  launch.timeout_seconds = config.launch.timeout_seconds;
  launch.threads_per_rank = config.run.threads;
}

}  // namespace zt
