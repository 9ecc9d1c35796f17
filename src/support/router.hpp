#pragma once

#include <cstdint>

#include "support/activation.hpp"

namespace zt {

/// How a token chooses its experts, and weighs them.
struct Router {
  static constexpr int most_groups = 64;

  int chosen = 1;
  bool sigmoid = false;    ///< An expert's score is its logit's sigmoid; otherwise it is the softmax over all.
  bool normalises = true;  ///< The chosen scores are scaled to sum to 1,
  float scale = 1;         ///< and then by this.
  int groups = 1;          ///< Of neighbouring experts. A group counts for as much as its best two,
  int open_groups = 1;     ///< and a token chooses within so many.
};

/// What stands between an expert's two layers: activation(gate) * up.
struct ExpertGate {
  static constexpr float sharpness = 1.702F;

  Activation activation = Activation::silu;
  /// Unless it is 0, gate and up alternate column by column, the gate is held below this and up within it, and the
  /// result is gate * sigmoid(sharpness * gate) * (up + 1). Otherwise they are the two halves.
  float limit = 0;
};

}  // namespace zt
