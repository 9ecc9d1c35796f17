#include "config/lr_schedule.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace zt {
namespace {

double warmup_length(const LrScheduleConfig& schedule, double total) {
  // The margin keeps 0.07 x 100 from being rounded up to 8.
  if (schedule.warmup_ratio) return std::ceil(*schedule.warmup_ratio * total * (1 - 1e-12));
  return static_cast<double>(schedule.warmup_steps);
}

/// How far warm-up has come, from 0 to 1.
double warmed(WarmupType type, double step, double length) {
  if (step >= length) return 1;
  if (type == WarmupType::linear) return std::max(step, 0.0) / length;
  return step <= 1 ? 0 : std::log(step) / std::log(length);
}

/// What is left of the rate's height above min_lr, from 1 to 0.
double remaining(const LrScheduleConfig& schedule, double step, double warmup, double total) {
  const bool wsd = schedule.type == LrScheduleType::wsd;
  const double start = wsd ? std::max(warmup, total - (schedule.decay_ratio * total)) : warmup;
  if (schedule.type == LrScheduleType::constant || step <= start) return 1;
  const double progress = step >= total ? 1 : (step - start) / (total - start);
  return schedule.type == LrScheduleType::cosine ? (1 + std::cos(std::numbers::pi * progress)) / 2 : 1 - progress;
}

}  // namespace

double learning_rate(const Config& config, std::int64_t step, std::int64_t total_steps) {
  const LrScheduleConfig& schedule = config.lr_schedule;
  const double peak = config.optimizer.lr;
  if (step <= schedule.start_step) return peak;
  step -= schedule.start_step;
  const auto total = static_cast<double>(schedule.total_steps.value_or(total_steps) - schedule.start_step);
  const double warmup = warmup_length(schedule, total);
  // Whatever its warm-up starts from, DeepSpeed's cosine takes its first step at a rate of 0.
  if (schedule.deepspeed_timing && schedule.type == LrScheduleType::cosine && step == 1) return 0;
  // DeepSpeed counts from -1 and advances after the update, and its logarithm and its cosine add one back.
  const auto counted = [&](bool adds_one) {
    const int lag = adds_one ? 1 : 2;
    return static_cast<double>(schedule.deepspeed_timing ? step - lag : step);
  };
  const double risen =
      warmup > 0 ? warmed(schedule.warmup_type, counted(schedule.warmup_type == WarmupType::log), warmup) : 1;
  if (risen < 1) return schedule.warmup_start_lr + ((peak - schedule.warmup_start_lr) * risen);
  const double left = remaining(schedule, counted(schedule.type == LrScheduleType::cosine), warmup, total);
  return left == 1 ? peak : schedule.min_lr + ((peak - schedule.min_lr) * left);
}

}  // namespace zt
