#include "engine/verdict.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "checkpoint/finite.hpp"

namespace zt {
namespace {

constexpr double smallest_loss_scale = 1;
/// The scale reaches the kernels as a float, and a run with vanishing gradients would double it for ever.
constexpr double largest_loss_scale = 0x1p100;

}  // namespace

double first_loss_scale(const PrecisionConfig& precision) {
  return precision.dtype == DType::f16 ? precision.initial_loss_scale : 1;
}

Verdict judge_step(const Config& config, const RunState& state, double loss, double scaled_squares) {
  Verdict verdict{.loss = loss, .grad_norm = std::sqrt(scaled_squares) / state.loss_scale};
  if (!std::isfinite(loss) || !std::isfinite(verdict.grad_norm)) {
    const bool in_fp16 = config.precision.dtype == DType::f16;
    verdict.skipped = in_fp16 && state.loss_scale > smallest_loss_scale;
    if (verdict.skipped) return verdict;
    throw RunError("step {}: the {} is not finite ({}), so the run stops with the weights untouched; {}{}",
                   state.step + 1, std::isfinite(loss) ? "gradient norm" : "loss",
                   std::isfinite(loss) ? verdict.grad_norm : loss,
                   in_fp16 ? R"(fp16 overflows even without loss scaling: try precision.dtype = "bf16", or )" : "",
                   advice_on_divergence);
  }
  verdict.gradient_scale = 1 / state.loss_scale;
  if (const double limit = config.optimizer.max_grad_norm; limit > 0) {
    // The 1e-6 is clip_grad_norm_'s.
    verdict.gradient_scale *= std::min(1.0, limit / (verdict.grad_norm + 1e-6));
  }
  return verdict;
}

Verdict verdict_without_labels() { return {.loss = std::nan(""), .skipped = true, .without_labels = true}; }

RunState after_step(const Config& config, RunState state, const Verdict& verdict) {
  ++state.step;
  state.samples_consumed += config.batch.global_size;
  if (verdict.without_labels) return state;
  if (verdict.skipped) {
    state.loss_scale = std::max(state.loss_scale / 2, smallest_loss_scale);
    state.steps_since_scale_change = 0;
    return state;
  }
  ++state.updates;
  if (config.precision.dtype == DType::f16 && ++state.steps_since_scale_change >= config.precision.loss_scale_window) {
    state.loss_scale = std::min(state.loss_scale * 2, largest_loss_scale);
    state.steps_since_scale_change = 0;
  }
  return state;
}

bool note_validation(Validations& validations, std::int64_t step, double loss) {
  if (std::exchange(validations.last_step, step) == step) return false;
  if (!std::isfinite(loss) || (validations.best_step && loss >= validations.best_loss)) {
    ++validations.since_best;
    return false;
  }
  validations = {validations.data, step, step, loss, 0};
  return true;
}

bool is_out_of_patience(const Config& config, const RunState& state) {
  return config.run.patience > 0 && state.validations.since_best >= config.run.patience;
}

}  // namespace zt
