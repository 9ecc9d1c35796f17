#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <cmath>
#include <limits>
#include "engine/ops/calls.hpp"
#include "engine/segments.hpp"

namespace zt {
namespace aten {

struct AttentionShape {
  std::int64_t head_dim = 0;
  std::int64_t sequence_length = 0;
  std::int64_t window = 0;
  float scale = 1;
};

/// [rows, 1, queries, keys]: true where the query sees the key.
inline at::Tensor visible_keys(const at::Tensor& positions, const AttentionShape& shape) {
  const at::Tensor index = at::arange(shape.sequence_length, positions.options());
  const at::Tensor distance = index.view({-1, 1}).sub(index);
  const at::Tensor reach = shape.window > 0 ? positions.clamp_max(shape.window - 1) : positions;
  return distance.le(reach.view({-1, 1, shape.sequence_length, 1})).logical_and(distance.ge(0));
}

inline at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const at::Tensor& positions, const AttentionShape& shape, const Mask& mask,
                            const at::Tensor& sinks = {}) {
  const std::int64_t rows = query.size(0) / shape.sequence_length;
  // LibTorch's fused attention would draw a mask of its own, and has no sinks.
  const bool by_hand = mask.probability > 0 || sinks.defined();
  // [rows, heads, sequence, head_dim], with each key head repeated for the query heads that share it.
  const auto by_head = [&](const at::Tensor& x) {
    const at::Tensor source = by_hand || x.is_cpu() ? widened(x) : x;
    return source.reshape({rows, shape.sequence_length, -1, 1, shape.head_dim})
        .expand({-1, -1, -1, query.size(1) / x.size(1), -1})
        .flatten(2, 3)
        .transpose(1, 2);
  };
  const at::Tensor visible = visible_keys(positions, shape);
  at::Tensor attended;
  if (by_hand) {
    at::Tensor scores = by_head(query).matmul(by_head(key).transpose(2, 3)).mul(shape.scale);
    scores = scores.masked_fill(visible.logical_not(), -std::numeric_limits<double>::infinity());
    scores = sinks.defined() ? scores.sub(scores.logsumexp(-1, true).logaddexp(widened(sinks).view({-1, 1, 1}))).exp()
                             : scores.softmax(-1);
    attended = dropout(scores, mask).matmul(by_head(value));
  } else {
    attended =
        at::scaled_dot_product_attention(by_head(query), by_head(key), by_head(value), visible, 0, false, shape.scale);
  }
  return attended.transpose(1, 2).reshape(query.sizes()).to(query.scalar_type());
}

}  // namespace aten

inline Tensors define(const op::Attention& op, const EagerNode& node) {
  const aten::AttentionShape shape{op.head_dim, node.options.sequence_length, op.window, op.scale};
  return {aten::attention(node[op.query], node[op.key], node[op.value], node.per_token(node.call.batch.positions),
                          shape, node.draw(op.mask), node[op.sinks])};
}

/// The kernels keep the log-sum-exp head by head.
inline Matrix by_head(const Matrix& sums) { return {sums.data, DType::f32, sums.columns, sums.rows, sums.rows}; }

/// For the forward op and the backward, which have these names in common.
AttentionArgs attention_args(const auto& op, const PlacedNode& node) {
  const Matrix sums = node[op.log_sum_exp];
  return {.out = node[op.y],
          .query = node[op.query],
          .key = node[op.key],
          .value = node[op.value],
          .log_sum_exp = by_head(sums),
          .head_dim = op.head_dim,
          .sequence_length = node.sequence_length(),
          .window = op.window < node.sequence_length() ? op.window : 0,
          .scale = op.scale,
          .positions = node.call.batch.positions,
          .segments = node.call.batch.segments,
          .mask = node.draw(op.mask, node.model.options.ranks.column_share(node.call.row_rank) * sums.columns)};
}

inline void launch(const op::Attention& op, const PlacedNode& node) {
  const AttentionArgs args = attention_args(op, node);
  node.kernels.run(args);
  if (node[op.sinks]) node.kernels.run(SinksArgs{args.out, args.log_sum_exp, node[op.sinks]});
}

inline void launch(const op::SinksBackward& op, const PlacedNode& node) {
  node.kernels.run(
      SinksArgs{node[op.y], by_head(node[op.log_sum_exp]), node[op.sinks], node[op.y_gradient], node[op.terms]});
}

inline void launch(const op::AttentionBackward& op, const PlacedNode& node) {
  node.kernels.run(AttentionBackwardArgs{attention_args(op, node), node[op.y_gradient], node[op.query_gradient],
                                         node[op.key_gradient], node[op.value_gradient]});
}

struct AttentionCase {
  std::int64_t rows, length, heads, kv_heads, head_dim;
  std::int64_t window = 0;
  bool packed = false;
  float dropout = 0;
};

/// Between them they take every route that a GPU has.
inline std::vector<AttentionCase> attention_cases(int variant) {
  return pick<std::vector<AttentionCase>>(
      variant, {{2, 128, 4, 2, 64}, {1, 24, 2, 1, 512}, {2, 75, 2, 1, 24, 0, true, 0.2F}},
      {{2, 135, 2, 2, 16}, {2, 50, 2, 1, 32, 20}, {3, 70, 2, 1, 128, 0, true}, {1, 140, 2, 2, 32, 20, true}},
      {{1, 150, 2, 1, 10, 9}, {2, 37, 1, 1, 70, 0, true, 0.1F}});
}

inline std::vector<std::int32_t> positions_of(const AttentionCase& shape) {
  std::vector<std::int32_t> positions;
  for (std::int64_t token = 0; token < shape.rows * shape.length; ++token) {
    const bool starts = token % shape.length == 0 || (shape.packed && (token % 97 == 5 || token % 97 == 6));
    positions.push_back(starts ? 0 : positions.back() + 1);
  }
  return positions;
}

/// With room for so few that three rows come in two parts, and with empty ones at the end.
inline Segments segments_of(Trial& trial, const AttentionCase& shape, const std::vector<std::int32_t>& positions) {
  if (!shape.packed) return {};
  std::vector<std::int32_t> bounds;
  Segments segments = find_segments(positions, {shape.length, /*most_per_part=*/7, /*coarse=*/true}, bounds);
  segments.bounds = trial.on_device(bounds);
  return segments;
}

template <bool backward>
void check_attention(Trial& trial, int variant) {
  // Flash attention rounds probabilities, and their gradients, to 16 bits on the way.
  constexpr double slack = 4;
  for (const AttentionCase& shape : attention_cases(variant)) {
    const std::int64_t tokens = shape.rows * shape.length;
    const Operand query = trial.random(tokens, shape.heads * shape.head_dim);
    const Operand key = trial.random(tokens, shape.kv_heads * shape.head_dim);
    const Operand value = trial.random(tokens, key.columns);
    const Operand out = trial.output(tokens, query.columns);
    const Operand log_sum_exp =
        trial.place(std::vector<double>(shape.heads * tokens), shape.heads, tokens, DType::f32, Spacing::dense);
    const std::vector<std::int32_t> positions = positions_of(shape);
    const Masks masks = masks_for(trial, shape.dropout, shape.rows);
    const float scale = 0.9F / std::sqrt(static_cast<float>(shape.head_dim));
    AttentionArgs args{out,
                       query,
                       key,
                       value,
                       log_sum_exp,
                       shape.head_dim,
                       shape.length,
                       shape.window,
                       scale,
                       trial.on_device(positions),
                       segments_of(trial, shape, positions),
                       masks.fused};
    trial.kernels().run(args);
    const std::array inputs{leaf(host(query)), leaf(host(key)), leaf(host(value))};
    const auto define = [&](const Tensor& queries, const Tensor& keys, const Tensor& values, const aten::Mask& mask) {
      return aten::attention(queries, keys, values, host(positions),
                             {shape.head_dim, shape.length, shape.window, scale}, mask);
    };
    const Tensor attended = define(inputs[0], inputs[1], inputs[2], masks.plain);
    if constexpr (backward) {
      const Operand for_out = trial.random(tokens, query.columns);
      const Operand for_query = trial.output(tokens, query.columns);
      const Operand for_key = trial.output(tokens, key.columns);
      const Operand for_value = trial.output(tokens, key.columns);
      const Operand stored = trial.place(values_of(attended), tokens, query.columns, trial.dtype());
      args.out = stored;
      trial.kernels().run(AttentionBackwardArgs{args, for_out, for_query, for_key, for_value});
      attended.backward(host(for_out));
      // A fused backward takes out . out_gradient from the stored, rounded output. The excess in that product lowers
      // each score's gradient by its probability times the excess, which would use up most of the tolerance.
      const Tensor by_head = host(stored).sub(attended.detach()).mul(host(for_out)).unflatten(1, {shape.heads, -1});
      const Tensor excess = by_head.sum(2, true).mul(scale).expand_as(by_head).flatten(1);
      const Tensor keys_as_values = leaf(host(key));
      const Tensor mean_keys = define(host(query), host(key), keys_as_values, {});
      mean_keys.backward(excess.mul(host(query)));
      compare(trial, "query_gradient", for_query, inputs[0].grad().sub(excess.mul(mean_keys)), slack);
      compare(trial, "key_gradient", for_key, inputs[1].grad().sub(keys_as_values.grad()), slack);
      compare(trial, "value_gradient", for_value, inputs[2].grad(), slack);
    } else {
      compare(trial, "out", out, attended, slack);
    }
  }
}

inline void check(For<SinksArgs> /*kernel*/, Trial& trial, int variant) {
  const Operand sinks = trial.random(1, 3, trial.dtype(), 2);
  const Operand out = trial.random(7, std::int64_t{3} * pick(variant, 64, 264, 11));
  const Operand log_sum_exp = trial.random(3, out.rows, DType::f32, 2);
  const Operand for_out = trial.random(out.rows, out.columns);
  const Operand terms = trial.output(out.rows, 3, DType::f32);
  const Tensor share = host(sinks).sub(host(log_sum_exp).t()).exp();
  trial.kernels().run(SinksArgs{out, log_sum_exp, sinks, for_out, terms});
  compare(trial, "terms", terms, host(out).mul(host(for_out)).unflatten(1, {3, -1}).sum(2).mul(share).neg());
  trial.kernels().run(SinksArgs{out, log_sum_exp, sinks});
  compare(trial, "out", out, host(out).unflatten(1, {3, -1}).div(share.add(1).unsqueeze(2)));
  compare(trial, "log_sum_exp", log_sum_exp, host(log_sum_exp).add(share.t().log1p()));
}

inline void check(For<AttentionArgs> /*kernel*/, Trial& trial, int variant) { check_attention<false>(trial, variant); }
inline void check(For<AttentionBackwardArgs> /*kernel*/, Trial& trial, int variant) {
  check_attention<true>(trial, variant);
}

}  // namespace zt
