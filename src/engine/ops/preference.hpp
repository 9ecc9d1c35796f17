#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/log_sigmoid.h>
#include <ATen/ops/stack.h>

#include "engine/ops/cross_entropy.hpp"

namespace zt {
namespace aten {

/// A list of Pairs.
struct Pairs {
  Tensor bounds, slots, references;
  Tensor are_real;

  Pairs(const Pair* list, std::int64_t count, DeviceAddress device) {
    constexpr std::int64_t words = sizeof(Pair) / sizeof(std::int32_t);
    const Tensor wholes = view_of(list, at::kInt, count * words, device).view({count, words});
    bounds = wholes.slice(1, 0, 3).contiguous();
    slots = wholes.select(1, 3).to(at::kLong);
    references = view_of(list, at::kFloat, count * words, device).view({count, words}).select(1, 4);
    are_real = bounds.select(1, 0).lt(bounds.select(1, 2));
  }

  [[nodiscard]] Tensor margins(const Tensor& losses) const {
    const Tensor stretches = at::bucketize(at::arange(losses.size(0), bounds.options()), bounds.flatten(), false, true);
    const Tensor wide = losses.to(at::kDouble);
    const Tensor sums = wide.new_zeros({bounds.numel() + 1}).index_add(0, stretches, wide).slice(0, 1).view({-1, 3});
    return sums.select(1, 1).sub(sums.select(1, 0)).to(losses.scalar_type());
  }

  /// The sums of the losses, of the rewards, and of how many of those are above 0.
  [[nodiscard]] Tensor sums(const Tensor& margins, float beta) const {
    const Tensor rewards = margins.sub(references).mul(beta);
    return at::stack({at::log_sigmoid(rewards).neg(), rewards, rewards.gt(0).to(rewards.scalar_type())})
        .mul(are_real)
        .sum(1);
  }
};

}  // namespace aten

inline Tensors define(const op::TokenLoss& op, const EagerNode& node) {
  return {aten::cross_entropy(node[op.logits], node.per_token(node.call.batch.labels), op.cap, at::Reduction::None)};
}

inline Tensors define(const op::Preference& op, const EagerNode& node) {
  const PreferenceArgs& args = node.call.batch.preference;
  const aten::Pairs pairs(args.pairs, args.count, node.device);
  const Tensor margins = pairs.margins(node[op.losses]);
  const Tensor sums = pairs.sums(margins, op.beta);
  aten::view_of(args.margins, at::kFloat, node.call.batch.pair_slots, node.device)
      .index_copy_(0, pairs.slots, margins.detach());
  aten::view_of(args.reward_sums, at::kDouble, 2, node.device).add_(sums.detach().slice(0, 1));
  return {sums[0]};
}

inline void launch(const op::TokenLoss& op, const PlacedNode& node) {
  for_each_share(op, node, [&](Range rows, const Matrix& logits, const std::int32_t* labels) {
    launch_loss(node, rows,
                {.logits = logits, .labels = labels, .cap = op.cap, .losses = node[op.losses].floats(rows.begin)});
  });
}

/// All ranks that work on the same rows have all of the losses, and the first of them reports.
inline void launch(const op::Preference& op, const PlacedNode& node) {
  PreferenceArgs args = node.call.batch.preference;
  const Matrix losses = node[op.losses];
  const std::int64_t count = node.tokens.size();
  for (int share = 0; share * count < losses.rows; ++share) {
    node.kernels.run(CombineArgs{as_row({args.per_token + node.first_token(op.losses, share), DType::f32, count}),
                                 as_row({losses.floats(share * count), DType::f32, count})});
  }
  if (node.tokens.end < node.model.options.own_tokens()) return;
  args.beta = op.beta;
  args.loss_sum = node.call.batch.loss_sum;
  node.kernels.run(node.call.row_rank == 0 ? args : PreferenceArgs{args.pairs, args.count, args.per_token, op.beta});
}

inline void check(For<PreferenceArgs> /*kernel*/, Trial& trial, int variant) {
  const std::int32_t length = pick(variant, 1200, 64, 37);
  // The last two have rewards so large that a plain sigmoid would overflow.
  const std::vector<Pair> list{{0, 3, 5, 1, 0.5F},
                               {5, 9, 11, 0, -2},
                               {11, 11, 11, 4, 0},
                               {11, 20, length - 4, 2, 400},
                               {length - 4, length - 2, length, 3, -400}};
  const Operand tokens = trial.random(1, length, DType::f32);
  const Operand margins = trial.output(1, 4, DType::f32);
  const Operand sums = trial.output(1, 3, DType::f64, /*accumulate=*/true);
  auto* const totals = static_cast<double*>(sums.data);
  trial.kernels().run(PreferenceArgs{trial.on_device(list), std::ssize(list), static_cast<float*>(tokens.data), 0.3F,
                                     static_cast<float*>(margins.data), totals, totals + 1});
  const aten::Pairs pairs(list.data(), std::ssize(list), {});
  const Tensor x = leaf(host_vector(tokens));
  const Tensor found = pairs.margins(x);
  const Tensor expected = pairs.sums(found, 0.3F);
  expected[0].backward();
  compare(trial, "margins", margins, found.index_select(0, pairs.slots.argsort()).slice(0, 0, 4));
  compare_sum(trial, "sums", sums, expected);
  compare(trial, "per_token", tokens, x.grad());
}

}  // namespace zt
