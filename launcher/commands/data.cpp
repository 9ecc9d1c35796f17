#include <unistd.h>

#include <algorithm>
#include <limits>

#include "config/load.hpp"
#include "data/preview.hpp"
#include "engine/job.hpp"
#include "launcher/command.hpp"
#include "support/log.hpp"
#include "support/numbers.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

constexpr std::int64_t most_per_launch_flag = 32768;
constexpr int most_ranks_tried = 1024;
constexpr std::int64_t byte_values = 256;

/// A file may need ranks that only its launch flags give. The samples do not depend on them, so the fewest that fit
/// will do. It is 0 if the file's own number fits, or none does.
int fitting_world_size(const ConfigRequest& request) {
  for (int world_size = 0; world_size <= most_ranks_tried; ++world_size) {
    Problems problems;
    load_config(request, world_size, problems);
    if (problems.empty()) return world_size;
  }
  return 0;
}

/// The job as a dry-run sees it, which needs no GPU, with data whose rows can be read.
Job job_with_rows(const Arguments& arguments) {
  const auto nodes = static_cast<int>(arguments.count("--nnodes", most_per_launch_flag).value_or(1));
  const auto per_node = static_cast<int>(arguments.count("--nproc-per-node", most_per_launch_flag).value_or(1));
  const ConfigRequest request{*arguments.text("--config"), arguments.all("--set"), arguments.all("--unset"), nodes};
  const int world_size = arguments.has("--nproc-per-node") ? nodes * per_node : fitting_world_size(request);
  Job job = prepare_job({.config = request, .world_size = world_size});
  job.data = open_data(job.config, job.data_context(DataMode::read));
  return job;
}

/// Token files may come without the tokenizer that made them, or with one that cannot be read.
std::optional<Tokenizer> tokenizer_to_show(const Job& job) {
  try {
    Tokenizer tokenizer = open_tokenizer(job.config.data, job.source.tokenizer);
    if (!tokenizer.is_bytes() || job.data.has_text || job.model.vocab_size == byte_values) return tokenizer;
    log_notice("tokens are shown as ids; for text, set data.tokenizer to the one that made them");
  } catch (const InputError& error) {
    log_notice(fmt::format("tokens are shown as ids: {}", error.what()));
  }
  return std::nullopt;
}

int run_data(const Arguments& arguments) {
  const Job job = job_with_rows(arguments);
  for (const std::string& notice : job.data.notices) log_notice(notice);
  const bool validation = arguments.has("--validation");
  if (validation && !job.data.validation) {
    throw InputError("--validation: {} has no data.validation or data.validation_split; add one, or leave the flag out",
                     job.config.file);
  }
  const Dataset& dataset = validation ? *job.data.validation : *job.data.train;
  const std::int64_t size = job.config.batch.global_size;
  const std::int64_t end = validation ? dataset.samples() : std::numeric_limits<std::int64_t>::max() / 4;
  const std::int64_t step = arguments.count("--step", ceil_div(end, size)).value_or(1);
  const Range samples{(step - 1) * size, std::min(step * size, end)};

  const bool json = arguments.has("--json");
  data::PreviewStyle style;
  if (!json) {
    if (!arguments.has("--ids")) style.tokenizer = tokenizer_to_show(job);
    style.colour = ::isatty(STDOUT_FILENO) == 1 && !environment_variable("NO_COLOR") &&
                   environment_variable("TERM").value_or("dumb") != "dumb";
    fmt::print("{} {}: samples {} to {}, of {} in an epoch; {}\n", validation ? "validation batch" : "step", step,
               samples.begin, samples.end - 1, dataset.samples(), data::preview_legend(style));
  }
  const auto length = static_cast<std::size_t>(job.config.data.sequence_length);
  std::vector<std::int32_t> tokens(length);
  std::vector<std::int32_t> labels(length);
  std::vector<std::int32_t> positions(length);
  const Row row{tokens, labels, positions};
  for (std::int64_t sample = samples.begin; sample < samples.end; ++sample) {
    dataset.read(sample, row);
    fmt::print("{}", json ? data::preview_json(sample, row) + "\n" : "\n" + data::preview_text(sample, row, style));
  }
  return exit_finished;
}

}  // namespace

Command data_command() {
  using Kind = Flag::Kind;
  return {.name = "data",
          .summary = "Show a step's samples, with the trained tokens highlighted",
          .examples =
              "zerotrain data --config run.toml\n"
              "zerotrain data --config run.toml --step 412 --json",
          .flags = {{"--config", Kind::path, "FILE", "The run's TOML file", true},
                    {"--step", Kind::integer, "N", "The step, counted from 1; by default the first"},
                    {"--validation", Kind::toggle, "", "Show data.validation; --step then counts its batches"},
                    {"--ids", Kind::toggle, "", "Show token ids in place of text"},
                    {"--json", Kind::toggle, "", "Print each sample's tokens, labels and positions on a line"},
                    {"--set", Kind::text, "KEY=VALUE", "Override a key, as in data.pack=false", false, true},
                    {"--unset", Kind::text, "KEY|TABLE", "Leave out a key or a table of the file", false, true},
                    {"--nproc-per-node", Kind::integer, "N", "The run's ranks on a node, where they decide the batch"},
                    {"--nnodes", Kind::integer, "N", "The run's nodes, likewise"}},
          .run = run_data};
}

}  // namespace zt
