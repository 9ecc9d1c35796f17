#include <cmath>

#include "engine/evaluation.hpp"
#include "engine/rank_devices.hpp"
#include "launcher/command.hpp"
#include "launcher/process/launch.hpp"
#include "support/printable.hpp"

namespace zt {
namespace {

int run_eval(const Arguments& arguments) {
  Launch launch = decide_launch(arguments);
  const std::string named = arguments.text("model").value_or("");
  JobRequest request{
      .config = {*arguments.text("--config"), arguments.all("--set"), arguments.all("--unset"), launch.nodes},
      .world_size = launch.world_size(),
      .data_mode = DataMode::check};
  Problems deferred;
  apply_config(launch, load_config(request.config, request.world_size, deferred));
  if (launch.spawns_ranks()) return run_launcher(launch, [&] { prepare_evaluation(request, find_trained(named)); });
  return run_rank(launch, [&](Session& session) {
    request.local_world_size = session.environment().local_world_size;
    const std::optional<double> loss = evaluate(request, find_trained(named, peers_of(session)), session);
    if (!loss) return exit_stopped;
    if (!std::isfinite(*loss))
      throw RunError("{}: its validation loss is not finite; check its weights, and the job's precision.dtype", named);
    if (session.rank() == 0) {
      print_report(arguments.has("--json") ? fmt::format("{{\"val_loss\": {}}}\n", *loss)
                                           : fmt::format("validation loss {:.6f}\n", *loss));
    }
    return exit_finished;
  });
}

}  // namespace

Command eval_command() {
  using Kind = Flag::Kind;
  std::vector<Flag> flags{
      {"model", Kind::path, "MODEL", "A Hugging Face folder, a hub id, an adapter, a checkpoint or a run's output_dir",
       true},
      {"--config", Kind::path, "FILE", "The job whose validation data, precision and layout count", true},
      {"--json", Kind::toggle, "", "Print the result as JSON"},
      {"--set", Kind::text, "KEY=VALUE", "Override a key, as in data.validation=test.jsonl", false, true},
      {"--unset", Kind::text, "KEY|TABLE", "Leave out a key or a table of the file", false, true}};
  for (Flag& flag : launch_flags()) flags.push_back(std::move(flag));
  return {.name = "eval",
          .summary = "Score a model on a job's validation data",
          .examples =
              "zerotrain eval runs/demo/best --config run.toml\n"
              "zerotrain eval runs/demo/checkpoints/step-500 --config run.toml --json",
          .flags = std::move(flags),
          .run = run_eval};
}

}  // namespace zt
