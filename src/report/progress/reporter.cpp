#include "report/progress/reporter.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <limits>

#include "report/progress/event_file.hpp"
#include "report/progress/metrics_file.hpp"
#include "report/progress/views.hpp"
#include "support/clock.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/text.hpp"
#include "support/wording.hpp"

namespace zt {
namespace {

constexpr std::string_view erase_below = "\r\x1b[J";

int terminal_columns() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

void write_to_terminal(std::string_view text) { std::fwrite(text.data(), 1, text.size(), stderr); }

/// The cursor is left on a blank line above the view. A log line, of any process, erases from there down as it starts.
void draw(const Progress& progress) {
  const std::vector<std::string> lines = live_view(progress, terminal_columns(), !environment_variable("NO_COLOR"));
  std::string text(erase_below);
  for (const std::string& line : lines) text += "\n" + line;
  write_to_terminal(text + fmt::format("\r\x1b[{}A", lines.size()));
}

std::vector<Scalar> scalars_of(const StepRecord& record) {
  constexpr double absent = std::numeric_limits<double>::quiet_NaN();
  const double real_tokens = record.real_tokens ? static_cast<double>(*record.real_tokens) : absent;
  return {{"loss", record.loss},
          {"grad_norm", record.skipped ? absent : record.grad_norm},
          {"lr", record.lr},
          {"tokens", static_cast<double>(record.tokens)},
          {"step_seconds", record.step_seconds},
          {"tokens_per_second", record.tokens_per_second},
          {"peak_tensor_bytes", static_cast<double>(record.peak_tensor_bytes)},
          {"peak_rss_bytes", static_cast<double>(record.peak_rss_bytes)},
          {"real_tokens", real_tokens},
          {"real_tokens_per_second", real_tokens / record.step_seconds},
          {"reward_margin", record.reward_margin.value_or(absent)},
          {"reward_accuracy", record.reward_accuracy.value_or(absent)},
          {"loss_scale", record.loss_scale.value_or(absent)},
          {"mfu", record.mfu.value_or(absent)},
          {"balance_loss", record.balance_loss.value_or(absent)},
          {"busiest_expert", record.busiest_expert.value_or(absent)}};
}

/// The first, the best and the last.
std::string summary_of(const std::vector<ValidationResult>& all) {
  const auto shown = [](const ValidationResult& result) {
    return fmt::format("{:.4f} at step {}", result.loss, result.step);
  };
  if (all.size() == 1) return shown(all.front());
  const auto best = std::ranges::min(all, {}, [](const ValidationResult& result) {
    return std::isnan(result.loss) ? std::numeric_limits<double>::infinity() : result.loss;
  });
  return fmt::format("first {}, best {}, last {}", shown(all.front()), shown(best), shown(all.back()));
}

}  // namespace

struct Reporter::Outputs {
  explicit Outputs(const ReporterOptions& given)
      : options(given),
        metrics(given.output_dir / "metrics.jsonl", given.resumed_step),
        latest{.step = given.resumed_step} {}

  /// Opened late, so that running a finished job again adds no file.
  EventFile& event_file() {
    if (!events) events = std::make_unique<EventFile>(options.output_dir / "tensorboard", options.resumed_step);
    return *events;
  }

  [[nodiscard]] Progress progress() const {
    const History& history = metrics.history();
    const auto steps_left = static_cast<double>(std::max<std::int64_t>(options.last_step - latest.step, 0));
    return {latest, options.last_step, steps_left * typical_step_seconds, history.losses,
            history.validations.empty() ? std::nullopt : std::optional(history.validations.back().loss)};
  }

  /// The first and last steps, every tenth of the run, and between them ever less often, down to twice a minute.
  [[nodiscard]] bool line_is_due() const {
    const std::int64_t tenth = std::max<std::int64_t>(options.last_step / 10, 1);
    return latest.step == options.resumed_step + 1 || latest.step == options.last_step || latest.step % tenth == 0 ||
           seconds_since(last_line) >= std::clamp(seconds_since(started) / 10, 2.0, 30.0);
  }

  void show() {
    const bool is_first = latest.step == options.resumed_step + 1;
    const bool is_last = latest.step == options.last_step;
    if (line_is_due()) {
      last_line = Clock::now();
      (!live || is_first || is_last ? log_info : log_detail)(progress_line(progress()));
    }
    constexpr double frame_seconds = 0.1;
    if (live && (is_first || is_last || seconds_since(last_frame) >= frame_seconds)) {
      last_frame = Clock::now();
      draw(progress());
    }
  }

  [[nodiscard]] std::string outcome(Ending ending) const {
    std::string text = ending == Ending::finished
                           ? fmt::format("finished at step {}", latest.step)
                           : fmt::format("stopped at step {} of {}", latest.step, options.last_step);
    if (tokens > 0) {
      text += fmt::format(": {} tokens in {}, {} tokens/s", format_count(static_cast<double>(tokens)),
                          format_duration(seconds_since(started)),
                          format_count(static_cast<double>(tokens) / step_seconds));
    }
    if (real_tokens < tokens) {
      text += fmt::format("; without padding, {} and {} tokens/s", format_count(static_cast<double>(real_tokens)),
                          format_count(static_cast<double>(real_tokens) / step_seconds));
    }
    return text;
  }

  ReporterOptions options;
  MetricsFile metrics;
  std::unique_ptr<EventFile> events;
  StepRecord latest;
  bool live = stderr_is_terminal();
  std::int64_t tokens = 0;  ///< In this job, as are the next two.
  std::int64_t real_tokens = 0;
  double step_seconds = 0;
  double typical_step_seconds = 0;
  Clock::time_point started = Clock::now();
  Clock::time_point last_line;
  Clock::time_point last_frame;
};

Reporter::Reporter(const ReporterOptions& options) : outputs_(std::make_unique<Outputs>(options)) {}

Reporter::~Reporter() {
  if (outputs_->live) write_to_terminal(erase_below);
}

void Reporter::step(const StepRecord& record) {
  Outputs& out = *outputs_;
  out.metrics.add(record);
  out.event_file().add(record.step, scalars_of(record));
  out.latest = record;
  out.tokens += record.tokens;
  out.real_tokens += record.real_tokens.value_or(record.tokens);
  out.step_seconds += record.step_seconds;
  // A mean of the last hundred steps or so. A job's first step is slow, and counts only until there is a second.
  const auto weight = static_cast<double>(std::clamp<std::int64_t>(record.step - out.options.resumed_step - 1, 1, 100));
  out.typical_step_seconds += (record.step_seconds - out.typical_step_seconds) / weight;
  out.show();
}

void Reporter::validation(std::int64_t step, double loss) {
  Outputs& out = *outputs_;
  out.metrics.add(ValidationResult{step, loss});
  out.event_file().add(step, std::array{Scalar{"val_loss", loss}});
  log_info(fmt::format("step {}/{}  validation loss {:.4f}", step, out.options.last_step, loss));
  if (out.live && out.tokens > 0) draw(out.progress());
}

bool Reporter::validated(std::int64_t step) const {
  const auto& all = outputs_->metrics.history().validations;
  return !all.empty() && all.back().step == step;
}

void Reporter::finish(Ending ending, std::optional<std::int64_t> kept_best) {
  const Outputs& out = *outputs_;
  const History& history = out.metrics.history();
  const fs::path folder = short_path(out.options.output_dir);
  const auto item = [](std::string_view name, std::string_view text) {
    log_info(fmt::format("  {:<11} {}", name, text));
  };
  const auto path_item = [&](std::string_view name, const fs::path& inside) {
    std::error_code ignored;
    if (fs::exists(folder / inside, ignored)) item(name, (folder / inside).string());
  };
  log_info(out.outcome(ending));
  if (!history.losses.empty()) {
    item("loss", fmt::format("{:.4f} -> {:.4f}{}", history.losses.front(), history.losses.back(),
                             out.live ? "  " + sparkline(history.losses, 40) : ""));
  }
  if (!out.options.hardware.empty() && out.tokens > 0) {
    item("step", fmt::format("{}; the prediction for {} was {}", format_step_time(out.typical_step_seconds),
                             out.options.hardware, format_step_time(out.options.predicted_step_seconds)));
  }
  if (!history.validations.empty()) item("validation", summary_of(history.validations));
  if (kept_best) item("best", fmt::format("{}, of step {}", (folder / "best").string(), *kept_best));
  if (ending == Ending::finished) {
    path_item("model", "final");
    path_item("adapter", "adapter");
  }
  path_item("checkpoint", fmt::format("checkpoints/step-{}", out.latest.step));
  path_item("metrics", "metrics.jsonl");
  item("curves", "tensorboard --logdir " + shell_word((folder / "tensorboard").string()));
  if (ending == Ending::finished) {
    log_info(fmt::format("try it: zerotrain generate {} --prompt \"Once upon a time\"",
                         shell_word((folder / "final").string())));
  } else {
    log_info("to resume, run the same command again, without --fresh");
  }
}

}  // namespace zt
