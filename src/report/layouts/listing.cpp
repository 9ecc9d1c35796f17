#include "report/layouts/listing.hpp"

#include <fmt/format.h>

#include <cmath>

#include "config/datum.hpp"
#include "config/load.hpp"
#include "support/text.hpp"
#include "support/wording.hpp"
#include "support/wrap.hpp"

namespace zt {
namespace {

std::string summary_of(const Config& config, int world_size) {
  const PipelineConfig& pipeline = config.pipeline;
  std::string text = fmt::format("{} x {}{}", world_size / config.ranks_per_replica(), describe_zero(config),
                                 describe_parallel(config));
  if (pipeline.stages > 1)
    text += fmt::format(" x {} stages, {}", pipeline.stages, value_text(config, "pipeline.schedule"));
  text += fmt::format(", micro {}", config.batch.micro_size);
  if (config.activation_checkpointing != CheckpointingMode::none)
    text += fmt::format(", {} checkpointing", value_text(config, "activation_checkpointing.mode"));
  return text + describe_offload(config);
}

/// Lines that a shell joins again.
std::string flag_lines(const std::vector<std::string>& sets, const std::string& indent) {
  std::string lines;
  std::string line = indent;
  for (const std::string& set : sets) {
    const std::string flag = set_flags({&set, 1});
    if (line != indent && line.size() + flag.size() + 3 > screen_columns)
      lines += std::exchange(line, indent) + " \\\n";
    line += (line == indent ? "" : " ") + flag;
  }
  return lines + line + '\n';
}

}  // namespace

std::string set_flags(std::span<const std::string> sets) {
  std::string flags;
  for (const std::string& set : sets) flags += fmt::format("{}--set {}", flags.empty() ? "" : " ", shell_word(set));
  return flags;
}

std::string layouts_text(const LayoutQuestion& question, const LayoutAnswer& answer, std::int64_t steps) {
  const Config& config = question.config;
  std::string text =
      wrap(fmt::format("{} of {} x {} tokens on {} of {} ({}). These layouts fit in {}, and all train the same model:",
                       counted(steps, "step"), config.batch.global_size, config.data.sequence_length,
                       counted(question.world_size, "rank"), question.hardware.name, describe_source(question.hardware),
                       format_bytes(question.limits.device_bytes.value_or(0))),
           "", "");
  text += fmt::format("\n{:>11}{:>9}{:>9}{:>5}{:>10}  layout\n", "step", "run", "tokens/s", "MFU", "memory");
  int number = 0;
  for (const FittingLayout& layout : answer.layouts) {
    const StepTime& time = layout.time;
    const std::string figures = fmt::format(
        "{:<2} {:>8} {:>8} {:>8} {:>3.0f}% {:>9}  ", ++number, format_step_time(time.seconds),
        format_duration(time.seconds * static_cast<double>(steps)), format_count(std::round(time.tokens_per_second)),
        100 * time.mfu, format_bytes(largest_device_need(layout.prediction)));
    text += wrap(summary_of(layout.config, question.world_size) + (layout.sets.empty() ? " (as it stands)" : ""),
                 figures, std::string(figures.size(), ' '));
  }
  const std::vector<std::string>& first = answer.layouts.front().sets;
  if (first.empty()) return text + "\nThe config is the first already. --json has the settings of the others.\n";
  return text + "\nFor the first, add these flags; --json has those of the others.\n" + flag_lines(first, "  ");
}

std::string layouts_json(const LayoutQuestion& question, const LayoutAnswer& answer, std::int64_t steps) {
  Datum json = Datum::of_table();
  json.put("hardware", Datum::of_text(question.hardware.name));
  json.put("hardware_source", Datum::of_text(name_of(question.hardware.source)));
  Datum& layouts = json.put("layouts", Datum::of_list());
  for (const FittingLayout& layout : answer.layouts) {
    Datum& entry = layouts.items.emplace_back(Datum::of_table());
    entry.put("set", Datum::of_texts(layout.sets));
    put_time(entry, layout.time, steps);
    entry.put("peak_tensor_bytes", Datum::of_integer(largest_peak(layout.prediction)));
    entry.put("bytes_sent_per_step", Datum::of_integer(most_bytes_sent(layout.prediction)));
  }
  return json_text(json, 3) + '\n';
}

void put_time(Datum& json, const StepTime& time, std::int64_t steps) {
  json.put("predicted_step_seconds", Datum::of_number(time.seconds));
  json.put("predicted_run_seconds", Datum::of_number(time.seconds * static_cast<double>(steps)));
  json.put("predicted_tokens_per_second", Datum::of_number(time.tokens_per_second));
  json.put("predicted_mfu", Datum::of_number(time.mfu));
  json.put("predicted_compute_seconds", Datum::of_number(time.compute_seconds));
  json.put("predicted_transfer_seconds", Datum::of_number(time.transfer_seconds));
  json.put("predicted_idle_seconds", Datum::of_number(time.idle_seconds));
}

}  // namespace zt
