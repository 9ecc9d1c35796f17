#pragma once

// What follows from a step's loss and norm: clipping, and the loss scale.

#include "checkpoint/manifest.hpp"
#include "config/config.hpp"

namespace zt {

/// Every rank derives it from the same sums, so all decide alike.
struct Verdict {
  double loss = 0;
  double grad_norm = 0;
  bool skipped = false;         ///< The weights and the optimizer stay as they were.
  bool without_labels = false;  ///< Why it is skipped, if fp16 did not overflow.
  double gradient_scale = 1;    ///< Undoes the loss scale, and clips.
};

/// The loss scale that a run starts with: 1, unless it is in fp16.
double first_loss_scale(const PrecisionConfig& precision);

/// Judges step state.step + 1 from its loss and its scaled gradient's squared norm. A value that is not finite, where
/// no smaller loss scale can help, is a RunError.
Verdict judge_step(const Config& config, const RunState& state, double loss, double scaled_squares);

/// A batch of unpacked examples may hold no label, and then has no loss.
Verdict verdict_without_labels();

/// The state once that step is over.
RunState after_step(const Config& config, RunState state, const Verdict& verdict);

/// Takes in a validation of `step`. Returns whether it is the best so far.
bool note_validation(Validations& validations, std::int64_t step, double loss);

bool is_out_of_patience(const Config& config, const RunState& state);

}  // namespace zt
