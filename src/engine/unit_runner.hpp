#pragma once

#include <cstdint>
#include <span>

#include "graph/profile.hpp"
#include "kernels/kernels.hpp"
#include "support/dtype.hpp"

namespace zt {

/// Asks for the logits that follow the first `tokens` of a micro-batch of one row, in place of the loss. No later token
/// is run.
struct NextToken {
  std::int64_t tokens = 0;
  Matrix logits;
};

/// One micro-batch, in device memory. The addresses are the same in every step.
struct MicroBatch {
  const std::int32_t* tokens = nullptr;     ///< [tokens]
  const std::int32_t* labels = nullptr;     ///< [tokens]; negative where the token is not trained on.
  const std::int32_t* positions = nullptr;  ///< [tokens]; 0 at the start of each segment.
  Segments segments;
  const std::uint64_t* row_keys = nullptr;    ///< [rows], for dropout.
  const float* gradient_scale = nullptr;      ///< The loss scale over the step's number of labels, or of pairs.
  double* loss_sum = nullptr;                 ///< The head adds its labels' losses here.
  NextToken sampling;                         ///< For a compiled unit.
  const std::int32_t* real_tokens = nullptr;  ///< [rows]: how many come before the padding.
  const float* row_gradient_scale = nullptr;  ///< The loss scale over the step's number of rows.
  double* balance_sums = nullptr;  ///< Routed layers add their rows' balance losses here, and next to it their loads.
  PreferenceArgs preference;       ///< Under DPO, but for its beta and its loss_sum.
  std::int64_t pair_slots = 0;     ///< Of the global batch.
};

/// Where a parameter is during one call. Both may be somewhere else in the next.
struct ParameterMemory {
  void* weights = nullptr;
  Elements gradient;
  bool overwrite = false;  ///< `gradient` holds nothing yet: write all of it, and do not add.
};

struct UnitCall {
  UnitId unit;
  Phase phase = Phase::forward;
  int micro_batch = 0;
  int span = 0;
  int row_rank = 0;  ///< Among the ranks that work on the same rows.
  int expert_rank = 0;
  MicroBatch batch;
  PerRegion<void*> regions;
  /// By ParamId. Only the weights and gradients that the phase's profile lists are valid.
  std::span<const ParameterMemory> parameters;
};

/// Runs units, eagerly or compiled, touching exactly what their profiles say.
class UnitRunner {
 public:
  UnitRunner() = default;
  UnitRunner(const UnitRunner&) = delete;
  UnitRunner& operator=(const UnitRunner&) = delete;
  virtual ~UnitRunner() = default;

  virtual void run(const UnitCall& call) = 0;
};

}  // namespace zt
