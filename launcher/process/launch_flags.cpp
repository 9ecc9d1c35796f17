#include "launcher/process/launch_flags.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "config/datum.hpp"
#include "launcher/process/schedulers.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

struct IdleFlag {
  const char* name;
  const char* reason;
  Flag::Kind kind = Flag::Kind::text;
};

constexpr const char* own_logs = "each rank writes to logs/ in run.output_dir, and rank 0 to the console too";
constexpr const char* no_script = "ranks are new runs of this program";
constexpr const char* no_such_thing = "zerotrain's launcher has nothing like it";

constexpr std::array idle_flags{
    IdleFlag{"--tee", own_logs},
    IdleFlag{"--redirects", own_logs},
    IdleFlag{"--log-dir", own_logs},
    IdleFlag{"--logs-specs", own_logs},
    IdleFlag{"--local-ranks-filter", own_logs},
    IdleFlag{"--log-line-prefix-template", own_logs},
    IdleFlag{"--duplicate-stdout-filters", own_logs},
    IdleFlag{"--duplicate-stderr-filters", own_logs},
    IdleFlag{"--event-log-handler", own_logs},
    IdleFlag{"--local-addr",
             "nodes reach node 0 at the master's address; GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME picks an interface"},
    IdleFlag{"--monitor-interval", "a rank's end is noticed at once"},
    IdleFlag{"--role", "all ranks have one role"},
    IdleFlag{"--start-method", no_script},
    IdleFlag{"--no-python", no_script, Flag::Kind::toggle},
    IdleFlag{"--signals-to-handle", "each stop signal makes the job save and stop"},
    IdleFlag{"--shutdown-timeout", "a stop waits for its checkpoint"},
    IdleFlag{"--numa-binding", no_such_thing},
    IdleFlag{"--virtual-local-rank", no_such_thing, Flag::Kind::toggle},
};

std::string variable_of(const Flag& flag) {
  std::string name = "PET_";
  for (const char letter : flag.name.substr(2)) name += letter == '-' ? '_' : static_cast<char>(std::toupper(letter));
  return name;
}

std::vector<std::string> rendezvous_settings(const Arguments& arguments) {
  std::vector<std::string> settings = split_trimmed(arguments.text("--rdzv-conf").value_or(""), ',');
  std::erase(settings, "");
  return settings;
}

/// The static rendezvous has the first name for it, and c10d the second.
bool is_timeout(const std::string& setting) {
  return setting.starts_with("timeout=") || setting.starts_with("join_timeout=");
}

}  // namespace

std::vector<Flag> launch_flags() {
  using Kind = Flag::Kind;
  std::vector<Flag> flags{
      {"--nproc-per-node", Kind::text, "N", "Ranks to start on this node: a number, gpu, cpu or auto"},
      {"--nnodes", Kind::text, "N", "Nodes in the job; run the command once on each"},
      {"--node-rank", Kind::integer, "I", "This node's number, from 0"},
      {"--master-addr", Kind::text, "HOST", "Node 0's name or address"},
      {"--master-port", Kind::integer, "PORT", "The port on node 0; 29500 by default, or a free one for one node"},
      {.name = "--rdzv-backend",
       .value_name = "NAME",
       .help = "With c10d, nodes are numbered on arrival",
       .choices = {"static", "c10d"}},
      {"--rdzv-endpoint", Kind::text, "HOST[:PORT]", "Where the nodes meet; it must be one of them"},
      {"--rdzv-id", Kind::text, "ID", "The job's name; a node with another one is turned away"},
      {"--rdzv-conf", Kind::text, "KEY=VALUE,...", "With timeout or join_timeout, the seconds that nodes wait to meet"},
      {"--standalone", Kind::toggle, "", "One node, even inside a larger SLURM job"},
      {"--max-restarts", Kind::integer, "N",
       "After a failure, restart all ranks from the last checkpoint, up to N times"},
  };
  for (const IdleFlag& idle : idle_flags) flags.push_back({.name = idle.name, .kind = idle.kind, .hidden = true});
  return flags;
}

Arguments with_variables(Arguments arguments, std::vector<std::string>& used) {
  for (const Flag& flag : launch_flags()) {
    const std::string name = variable_of(flag);
    const std::optional<std::string> value = environment_variable(name.c_str());
    if (!value || arguments.has(flag.name)) continue;
    if (flag.kind == Flag::Kind::toggle && number_variable(name.c_str()) == 0) continue;
    if (!flag.choices.empty() && std::ranges::count(flag.choices, *value) == 0) {
      throw InputError("{}: {} is not one of {}", name, shell_word(*value), fmt::join(flag.choices, ", "));
    }
    arguments.values[flag.name] = {*value};
    used.push_back(name + "=" + shell_word(*value));
  }
  return arguments;
}

std::vector<std::string> idle_flag_notices(const Arguments& arguments) {
  std::vector<std::string> notices;
  for (const IdleFlag& idle : idle_flags) {
    if (arguments.has(idle.name)) notices.push_back(fmt::format("{} has no effect: {}", idle.name, idle.reason));
  }
  for (const std::string& setting : rendezvous_settings(arguments)) {
    if (is_timeout(setting)) continue;
    notices.push_back(
        fmt::format("--rdzv-conf {} has no effect: only timeout and join_timeout do", shell_word(setting)));
  }
  return notices;
}

std::optional<double> meeting_seconds(const Arguments& arguments) {
  constexpr int most_seconds = 1'000'000'000;
  std::optional<double> seconds;
  for (const std::string& setting : rendezvous_settings(arguments)) {
    if (is_timeout(setting))
      seconds = whole_number("--rdzv-conf", setting.substr(setting.find('=') + 1), 1, most_seconds);
  }
  return seconds;
}

}  // namespace zt
