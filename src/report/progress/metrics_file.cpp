#include "report/progress/metrics_file.hpp"

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <limits>

namespace zt {
namespace {

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

/// The shortest text that reads back as the same double, and as a float rather than an integer.
std::string json_number(double value) {
  if (!std::isfinite(value)) return "null";
  const std::string text = fmt::format("{}", value);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

/// A number in one of our own lines, which are flat objects; NaN for null.
std::optional<double> number_at(std::string_view line, std::string_view quoted_key) {
  const std::size_t key = line.find(quoted_key);
  if (key == std::string_view::npos) return std::nullopt;
  const std::size_t start = std::min(line.size(), line.find_first_not_of(": ", key + quoted_key.size()));
  double value = not_a_number;
  std::from_chars(line.data() + start, line.data() + line.size(), value);
  return value;
}

}  // namespace

MetricsFile::MetricsFile(const fs::path& path, std::int64_t resumed_step)
    : file_(path, read_history(path, resumed_step)) {}

std::int64_t MetricsFile::read_history(const fs::path& path, std::int64_t resumed_step) {
  std::error_code ignored;
  if (!fs::exists(path, ignored)) return 0;
  const MappedFile mapped(path);
  const std::string_view text(reinterpret_cast<const char*>(mapped.bytes().data()), mapped.bytes().size());
  std::size_t kept = 0;
  for (std::size_t end = text.find('\n'); end != std::string_view::npos; kept = end + 1, end = text.find('\n', kept)) {
    const std::string_view line = text.substr(kept, end - kept);
    const double step = number_at(line, R"("step")").value_or(not_a_number);
    // After a power cut, a file's last blocks may read as zeros.
    if (step > static_cast<double>(resumed_step) || line.find('\0') != std::string_view::npos) break;
    trailing_validation_.reset();
    if (const auto loss = number_at(line, R"("loss")")) history_.losses.push_back(static_cast<float>(*loss));
    if (const auto loss = number_at(line, R"("val_loss")"); loss && step >= 0) {
      history_.validations.push_back({static_cast<std::int64_t>(step), *loss});
      trailing_validation_ = static_cast<std::int64_t>(kept);
    }
  }
  return static_cast<std::int64_t>(kept);
}

void MetricsFile::add(const StepRecord& record) {
  std::string line =
      fmt::format(R"({{"step": {}, "loss": {}, "grad_norm": {}, "lr": {}, "tokens": {}, "step_seconds": {}, )"
                  R"("tokens_per_second": {}, "peak_tensor_bytes": {}, "peak_rss_bytes": {})",
                  record.step, json_number(record.loss), record.skipped ? "null" : json_number(record.grad_norm),
                  json_number(record.lr), record.tokens, json_number(record.step_seconds),
                  json_number(record.tokens_per_second), record.peak_tensor_bytes, record.peak_rss_bytes);
  if (record.real_tokens) {
    line += fmt::format(R"(, "real_tokens": {}, "real_tokens_per_second": {})", *record.real_tokens,
                        json_number(static_cast<double>(*record.real_tokens) / record.step_seconds));
  }
  if (record.reward_margin) line += R"(, "reward_margin": )" + json_number(*record.reward_margin);
  if (record.reward_accuracy) line += R"(, "reward_accuracy": )" + json_number(*record.reward_accuracy);
  if (record.skipped) line += R"(, "skipped": true)";
  if (record.loss_scale) line += R"(, "loss_scale": )" + json_number(*record.loss_scale);
  if (record.mfu) line += R"(, "mfu": )" + json_number(*record.mfu);
  if (record.balance_loss) line += R"(, "balance_loss": )" + json_number(*record.balance_loss);
  if (record.busiest_expert) line += R"(, "busiest_expert": )" + json_number(*record.busiest_expert);
  if (record.allocations) line += fmt::format(R"(, "allocations": {})", *record.allocations);
  file_.append(line + "}\n");
  if (std::isfinite(record.loss)) history_.losses.push_back(static_cast<float>(record.loss));
  trailing_validation_.reset();
}

void MetricsFile::add(const ValidationResult& result) {
  if (trailing_validation_ && history_.validations.back().step == result.step) {
    history_.validations.pop_back();
    file_.cut_to(*trailing_validation_);
  }
  trailing_validation_ = file_.size();
  file_.append(fmt::format("{{\"step\": {}, \"val_loss\": {}}}\n", result.step, json_number(result.loss)));
  history_.validations.push_back(result);
}

}  // namespace zt
