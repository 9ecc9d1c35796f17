#pragma once

#include <ATen/ops/nll_loss.h>
#include "engine/ops/calls.hpp"

namespace zt {
namespace aten {

/// The sum over the tokens whose label is not negative, in at least fp32.
inline at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& labels, float cap) {
  constexpr std::int64_t ignored = -1;
  const Tensor capped = cap > 0 ? widened(logits).div(cap).tanh().mul(cap) : widened(logits);
  return at::nll_loss(capped.log_softmax(-1), labels.to(at::kLong).clamp_min(ignored), {}, at::Reduction::Sum, ignored);
}

}  // namespace aten

inline Tensors define(const op::CrossEntropy& op, const EagerNode& node) {
  return {aten::cross_entropy(node[op.logits], node.per_token(node.call.batch.labels), op.cap)};
}

inline void launch(const op::CrossEntropy& op, const PlacedNode& node) {
  const MicroBatch& batch = node.call.batch;
  if (batch.sampling.logits) return node.kernels.run(CombineArgs{batch.sampling.logits, node[op.logits]});
  node.kernels.run(CrossEntropyArgs{node[op.logits], batch.labels + node.tokens.begin, batch.loss_sum,
                                    node[op.gradient] ? batch.gradient_scale : nullptr, op.cap});
}

inline void check_cross_entropy(Trial& trial, int variant, float cap) {
  // The first is wider than any GPU's shared memory.
  const Operand logits = trial.random(pick(variant, 3, 9, 21), pick(variant, 120'000, 520, 101), trial.dtype(), 3);
  auto labels = trial.random_indices(logits.rows, logits.columns);
  labels[0] = static_cast<std::int32_t>(logits.columns - 1);
  labels[2] = -100;
  const Operand sum = trial.output(1, 1, DType::f64, /*accumulate=*/true);
  const float scale = 24;
  const bool with_gradient = variant != 1;
  trial.kernels().run(CrossEntropyArgs{logits, trial.on_device(labels), static_cast<double*>(sum.data),
                                       with_gradient ? trial.on_device(std::vector{scale}) : nullptr, cap});
  const Tensor x = leaf(host(logits));
  const Tensor loss = aten::cross_entropy(x, host(labels), cap);
  compare_sum(trial, "loss_sum", sum, loss);
  loss.mul(scale).backward();
  compare(trial, "logits", logits, with_gradient ? x.grad() : x);
}

inline void check(For<CrossEntropyArgs> /*kernel*/, Trial& trial, int variant) {
  for (const float cap : {0.0F, 4.0F}) check_cross_entropy(trial, variant, cap);
}

}  // namespace zt
