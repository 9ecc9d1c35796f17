#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/stack.h>

#include <limits>

#include "engine/ops/calls.hpp"

namespace zt {
namespace aten {

/// `operands` are in the op's order. It works in chunks, since autograd would otherwise keep a state for every token.
inline Tensor delta_rule(const Tensors& operands, const Tensor& positions, const DeltaSizes& sizes) {
  constexpr std::int64_t n = DeltaSizes::chunk;
  // [chunks, rows, heads, n, features]
  const auto in_chunks = [&](const Tensor& x, std::int64_t heads, std::int64_t repeats = 1) {
    const Tensor padded =
        at::constant_pad_nd(x.reshape({sizes.rows, sizes.length, -1}), {0, 0, 0, (sizes.chunks() * n) - sizes.length});
    return padded.view({sizes.rows, sizes.chunks(), n, heads, 1, -1})
        .expand({-1, -1, -1, -1, repeats, -1})
        .permute({1, 0, 3, 4, 2, 5})
        .flatten(2, 3)
        .contiguous();
  };
  const Tensor query = in_chunks(widened(operands[0]), sizes.key_heads, sizes.group());
  const Tensor key = in_chunks(widened(operands[1]), sizes.key_heads, sizes.group());
  const Tensor value = in_chunks(widened(operands[2]), sizes.value_heads);
  const Tensor decayed = in_chunks(operands[3], sizes.value_heads).cumsum(3);
  const Tensor strength = in_chunks(widened(operands[4]), sizes.value_heads);

  const Tensor index = at::arange(n, positions.options());
  const Tensor example_start = index.unsqueeze(1).sub(in_chunks(positions, 1));
  const Tensor unseen = index.gt(index.unsqueeze(1)).logical_or(index.lt(example_start));
  const Tensor between = decayed.sub(decayed.mT()).masked_fill(unseen, -std::numeric_limits<double>::infinity()).exp();
  const Tensor from_state = decayed.exp().mul(example_start.lt(0));
  const Tensor solved = at::linalg_solve_triangular(key.matmul(key.mT()).mul(between).mul(strength),
                                                    at::cat({value, key.mul(from_state)}, -1).mul(strength),
                                                    /*upper=*/false, /*left=*/true, /*unitriangular=*/true);

  const Tensors fresh = solved.narrow(-1, 0, sizes.value_dim).unbind();
  const Tensors erasing = solved.narrow(-1, sizes.value_dim, sizes.key_dim).unbind();
  const Tensors reading = query.mul(from_state).unbind();
  const Tensors scores = query.matmul(key.mT()).mul(between).unbind();
  const Tensors writing = key.mul(between.narrow(-2, n - 1, 1).mT()).unbind();
  const Tensors left = from_state.narrow(-2, n - 1, 1).unbind();
  Tensor state = value.new_zeros({sizes.rows, sizes.value_heads, sizes.key_dim, sizes.value_dim});
  Tensors outs;
  for (std::int64_t chunk = 0; chunk < sizes.chunks(); ++chunk) {
    const Tensor writes = fresh[chunk].sub(erasing[chunk].matmul(state));
    outs.push_back(reading[chunk].matmul(state).add(scores[chunk].matmul(writes)));
    state = state.mul(left[chunk]).add(writing[chunk].mT().matmul(writes));
  }
  return at::stack(outs, 1)
      .transpose(2, 3)
      .flatten(1, 2)
      .narrow(1, 0, sizes.length)
      .reshape(operands[2].sizes())
      .to(operands[2].scalar_type());
}

}  // namespace aten

inline Tensors define(const op::DeltaRule& op, const EagerNode& node) {
  return {aten::delta_rule(node.inputs, node.per_token(node.call.batch.positions), op.sizes({node, node.options}))};
}

inline DeltaRuleArgs delta_rule_args(const op::DeltaHeads& op, const PlacedNode& node, const Matrix& out) {
  DeltaSizes sizes = op.sizes({{node.node, node.model.units[node.call.unit].values}, node.model.options});
  sizes.length = node.sequence_length();
  return {out,
          node[op.query],
          node[op.key],
          node[op.value],
          node[op.log_decay],
          node[op.strength],
          node.call.batch.positions,
          sizes};
}

inline void launch(const op::DeltaRule& op, const PlacedNode& node) {
  node.kernels.run(delta_rule_args(op, node, node[op.y]));
}

inline void launch(const op::DeltaRuleBackward& op, const PlacedNode& node) {
  node.kernels.run(DeltaRuleBackwardArgs{delta_rule_args(op, node, {}), node[op.y_gradient], node[op.query_gradient],
                                         node[op.key_gradient], node[op.value_gradient], node[op.log_decay_gradient],
                                         node[op.strength_gradient]});
}

/// The decay is slow, so that a state matters for several chunks. Examples begin within chunks and with them.
template <bool backward>
void check_delta_rule(Trial& trial, int variant) {
  const auto sizes = pick<DeltaSizes>(variant, {1, 192, 1, 1, 72, 80}, {2, 70, 1, 2, 16, 8}, {1, 150, 2, 2, 11, 5});
  const auto positions =
      packed_positions(pick<std::vector<std::int32_t>>(variant, {192}, {64, 6, 3, 67}, {20, 1, 120, 9}));
  const std::int64_t tokens = sizes.rows * sizes.length;
  const auto placed = [&](const Tensor& values, DType dtype) {
    return trial.place(values_of(values), tokens, values.size(1), dtype);
  };
  const float deviation = 1 / std::sqrt(static_cast<float>(sizes.key_dim));
  const std::array operands{trial.random(tokens, sizes.key_heads * sizes.key_dim, trial.dtype(), deviation),
                            trial.random(tokens, sizes.key_heads * sizes.key_dim, trial.dtype(), deviation),
                            trial.random(tokens, sizes.value_heads * sizes.value_dim),
                            placed(host(trial.random(tokens, sizes.value_heads)).abs().mul(-0.01), DType::f32),
                            placed(host(trial.random(tokens, sizes.value_heads)).sigmoid(), trial.dtype())};
  Tensors leaves;
  for (const Operand& operand : operands) leaves.push_back(leaf(host(operand)));
  const Tensor y = aten::delta_rule(leaves, host(positions), sizes);
  const Operand out = backward ? Operand{} : trial.output(tokens, y.size(1));
  const DeltaRuleArgs args{
      out, operands[0], operands[1], operands[2], operands[3], operands[4], trial.on_device(positions), sizes};
  if constexpr (backward) {
    const Operand for_out = trial.random(tokens, y.size(1));
    std::vector<Operand> gradients;
    gradients.reserve(operands.size());
    for (const Operand& operand : operands) gradients.push_back(trial.output(tokens, operand.columns, operand.dtype));
    trial.kernels().run(
        DeltaRuleBackwardArgs{args, for_out, gradients[0], gradients[1], gradients[2], gradients[3], gradients[4]});
    y.backward(host(for_out));
    constexpr std::array names{"query_gradient", "key_gradient", "value_gradient", "log_decay_gradient",
                               "strength_gradient"};
    // The heads that share a key head each round what they add to its gradients.
    for (std::size_t i = 0; i < names.size(); ++i)
      compare(trial, names.at(i), gradients[i], leaves[i].grad(), i < 2 ? static_cast<double>(sizes.group()) : 1);
  } else {
    trial.kernels().run(args);
    compare(trial, "out", out, y);
  }
}

inline void check(For<DeltaRuleArgs> /*kernel*/, Trial& trial, int variant) { check_delta_rule<false>(trial, variant); }
inline void check(For<DeltaRuleBackwardArgs> /*kernel*/, Trial& trial, int variant) {
  check_delta_rule<true>(trial, variant);
}

}  // namespace zt
