#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include "engine/ops/route.hpp"

namespace zt {
namespace aten {

/// The sums over the rows of the balance loss, and of the load.
inline Tensor balance(const Tensor& scores, const Tensor& routing, const Tensor& real_tokens, int chosen) {
  const std::int64_t rows = real_tokens.size(0);
  const std::int64_t experts = scores.size(1);
  const Tensor lengths = real_tokens.view({rows, 1, 1});
  const Tensor is_real = at::arange(scores.size(0) / rows, real_tokens.options()).view({1, -1, 1}).lt(lengths);
  const Tensor shares = is_real.to(scores.scalar_type()).div(lengths.clamp_min(1));
  const auto mean = [&](const Tensor& x) { return x.view({rows, -1, experts}).mul(shares).sum(1); };
  const Tensor often = mean(routing.ne(0));
  const Tensor probable = mean(scores.div(scores.sum(-1, true).add(1e-20)));
  return at::stack({often.mul(probable).sum(), often.amax(1).sum().div(chosen)}).mul(experts);
}

}  // namespace aten

inline Tensors define(const op::Balance& op, const EagerNode& node) {
  const MicroBatch& batch = node.call.batch;
  if (node.call.phase == Phase::evaluate) return {};
  const Tensor sums =
      aten::balance(node[op.scores], node[op.routing],
                    aten::view_of(batch.real_tokens, at::kInt, node.options.rows, node.device), op.router.chosen);
  if (node.call.phase == Phase::forward)
    aten::view_of(batch.balance_sums, at::kDouble, 2, node.device).add_(sums.detach());
  if (op.weight > 0 && sums.requires_grad())
    node.side_losses.push_back(
        sums[0].mul(op.weight).mul(aten::view_of(batch.row_gradient_scale, at::kFloat, 1, node.device).squeeze()));
  return {};
}

inline void launch(const op::Balance& op, const PlacedNode& node) {
  const MicroBatch& batch = node.call.batch;
  if (node.call.phase == Phase::evaluate) return;
  node.kernels.run(BalanceArgs{op.router, node[op.scores_gradient], node[op.scores], node[op.counts], node[op.routing],
                               node.first_token(op.scores), node.sequence_length(), batch.real_tokens,
                               batch.row_gradient_scale, op.weight,
                               node.call.phase == Phase::forward ? batch.balance_sums : nullptr});
}

inline void check(For<BalanceArgs> /*kernel*/, Trial& trial, int variant) {
  constexpr std::int64_t length = 12;
  const Router router{.chosen = 2, .sigmoid = variant == 1};
  const std::vector<std::int32_t> real_tokens{length, 0, 7};
  const Tensors routed =
      aten::route(host(trial.random(3 * length, pick(variant, 40, 8, 5), DType::f32)), router, {}, {});
  const auto place = [&](const Tensor& tensor) {
    return trial.place(values_of(tensor), tensor.size(0), tensor.size(1), DType::f32);
  };
  const Operand routing = place(routed[0]);
  const Operand scores = place(routed[1]);
  const Operand gradient = trial.output(scores.rows, scores.columns, DType::f32);
  const Operand counts = trial.output(scores.rows, scores.columns, DType::f32);
  const Operand sums = trial.output(1, 2, DType::f64, /*accumulate=*/true);
  // As two ranks would, whose border lies within a row.
  for (const Range tokens : {Range{0, 29}, Range{29, scores.rows}}) {
    const auto own = [&](const Matrix& whole) { return whole.block(tokens, {0, whole.columns}); };
    trial.kernels().run(BalanceArgs{router, own(gradient), own(scores), own(counts), routing, tokens.begin, length,
                                    trial.on_device(real_tokens), trial.on_device(std::vector{4.0F}), 0.5F,
                                    static_cast<double*>(sums.data)});
  }
  const Tensor x = leaf(host(scores));
  const Tensor expected = aten::balance(x, host(routing), host(real_tokens), router.chosen);
  expected[0].mul(2).backward();
  compare_sum(trial, "sums", sums, expected);
  compare(trial, "gradient", gradient, x.grad());
}

}  // namespace zt
