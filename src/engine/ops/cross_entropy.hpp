#pragma once

#include <ATen/ops/cat.h>
#include <ATen/ops/nll_loss.h>

#include "engine/ops/calls.hpp"

namespace zt {
namespace aten {

/// Of the tokens whose label is not negative, in at least fp32.
inline at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& labels, float cap,
                                at::Reduction::Reduction reduction = at::Reduction::Sum) {
  constexpr std::int64_t ignored = -1;
  const Tensor capped = cap > 0 ? widened(logits).div(cap).tanh().mul(cap) : widened(logits);
  return at::nll_loss(capped.log_softmax(-1), labels.to(at::kLong).clamp_min(ignored), {}, reduction, ignored);
}

}  // namespace aten

inline Tensors define(const op::CrossEntropy& op, const EagerNode& node) {
  return {aten::cross_entropy(node[op.logits], node.per_token(node.call.batch.labels), op.cap)};
}

/// Calls use(rows, logits, labels) for each rank's share of a chunk. The logits are those within the vocabulary.
void for_each_share(const op::Logits& op, const PlacedNode& node, const auto& use) {
  const Matrix logits = node[op.logits];
  const std::int64_t real = op.vocabulary > 0 ? op.vocabulary - (node.tensor_rank() * logits.columns) : logits.columns;
  for (int share = 0; share * node.tokens.size() < logits.rows; ++share) {
    const Range rows = Range{0, node.tokens.size()}.shifted(share * node.tokens.size());
    use(rows, logits.block(rows, overlap({0, logits.columns}, {0, real})),
        node.call.batch.labels + node.first_token(op.logits, share));
  }
}

inline void launch(const op::PartialSoftmax& op, const PlacedNode& node) {
  for_each_share(op, node, [&](Range rows, const Matrix& logits, const std::int32_t* labels) {
    node.kernels.run(PartialSoftmaxArgs{node[op.part].block(rows, {0, 2}), logits, labels, op.cap});
  });
}

/// Runs the kernel for one share of a chunk, on the whole vocabulary or on this rank's part of it.
inline void launch_loss(const PlacedNode& node, Range rows, const CrossEntropyArgs& args) {
  const Matrix gathered = node[op::Loss::parts];
  if (!gathered) return node.kernels.run(args);
  const Matrix parts{gathered.data, DType::f32, gathered.columns / 2, 2 * gathered.rows, 2 * gathered.rows};
  node.kernels.run(PartialCrossEntropyArgs{args, parts.block({0, parts.rows}, {2 * rows.begin, 2 * rows.end}),
                                           node.tensor_rank() * node[op::Loss::logits].columns});
}

inline void launch(const op::CrossEntropy& op, const PlacedNode& node) {
  const MicroBatch& batch = node.call.batch;
  if (batch.sampling.logits) return node.kernels.run(CombineArgs{batch.sampling.logits, node[op.logits]});
  for_each_share(op, node, [&](Range rows, const Matrix& logits, const std::int32_t* labels) {
    launch_loss(
        node, rows,
        {logits, labels, op.weighted ? nullptr : batch.loss_sum, node[op.gradient] ? batch.gradient_scale : nullptr,
         op.cap, nullptr, op.weighted ? batch.preference.per_token + (labels - batch.labels) : nullptr});
  });
}

/// As three ranks would, of which the last has only padding.
inline void run_in_parts(Trial& trial, const CrossEntropyArgs& args) {
  const Matrix& logits = args.logits;
  const std::array bounds{std::int64_t{0}, logits.columns / 3, logits.columns, logits.columns};
  const Operand parts =
      trial.place(std::vector<double>(6 * logits.rows), 3, 2 * logits.rows, DType::f32, Spacing::dense);
  const auto logits_of = [&](int rank) {
    return logits.block({0, logits.rows}, {bounds.at(rank), bounds.at(rank + 1)});
  };
  for (int rank = 0; rank < 3; ++rank) {
    const Matrix own{parts.block({rank, rank + 1}, {0, 2}).data, DType::f32, logits.rows, 2, 2};
    trial.kernels().run(PartialSoftmaxArgs{own, logits_of(rank), args.labels, args.cap});
  }
  for (int rank = 0; rank < 3; ++rank) {
    PartialCrossEntropyArgs own{args, parts, bounds.at(rank)};
    own.logits = logits_of(rank);
    if (args.losses != nullptr) own.losses += rank * logits.rows;
    trial.kernels().run(own);
  }
}

inline void check_cross_entropy(Trial& trial, int variant, float cap, bool in_parts) {
  // The first is wider than any GPU's shared memory.
  const Operand logits = trial.random(pick(variant, 3, 9, 21), pick(variant, 120'000, 520, 101), trial.dtype(), 3);
  auto labels = trial.random_indices(logits.rows, logits.columns);
  labels[0] = static_cast<std::int32_t>(logits.columns - 1);
  labels[2] = -100;
  const Operand sum = trial.output(1, 1, DType::f64, /*accumulate=*/true);
  const float scale = 24;
  const bool with_gradient = variant != 1;
  const Operand weights = variant == 2 ? trial.random(1, logits.rows, DType::f32) : Operand{};
  const Operand losses = variant == 0 ? Operand{} : trial.output(1, (in_parts ? 3 : 1) * logits.rows, DType::f32);
  const CrossEntropyArgs args{logits,
                              trial.on_device(labels),
                              static_cast<double*>(sum.data),
                              with_gradient ? trial.on_device(std::vector{scale}) : nullptr,
                              cap,
                              static_cast<float*>(losses.data),
                              static_cast<float*>(weights.data)};
  in_parts ? run_in_parts(trial, args) : trial.kernels().run(args);
  const Tensor x = leaf(host(logits));
  const Tensor each = aten::cross_entropy(x, host(labels), cap, at::Reduction::None);
  compare_sum(trial, "loss_sum", sum, each.sum());
  const Tensor in_first_part = host(labels).lt(logits.columns / 3);
  compare(trial, "losses", losses,
          in_parts ? at::cat({each.mul(in_first_part), each.mul(in_first_part.logical_not()), each.mul(0)}) : each);
  (weights ? each.mul(host_vector(weights)) : each).sum().mul(scale).backward();
  compare(trial, "logits", logits, with_gradient ? x.grad() : x);
}

inline void check(For<CrossEntropyArgs> /*kernel*/, Trial& trial, int variant) {
  for (const float cap : {0.0F, 4.0F}) check_cross_entropy(trial, variant, cap, false);
}

// These two are only of use together.
inline void check(For<PartialSoftmaxArgs> /*kernel*/, Trial& trial, int variant) {
  check_cross_entropy(trial, variant, 0, true);
}
inline void check(For<PartialCrossEntropyArgs> /*kernel*/, Trial& trial, int variant) {
  check_cross_entropy(trial, variant, 4, true);
}

}  // namespace zt
