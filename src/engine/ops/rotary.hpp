#pragma once

#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>

#include "engine/ops/calls.hpp"

namespace zt {
namespace aten {

/// `table` is [positions + short_rows, width]: the cosines, then the sines.
inline Tensor rotary(const Tensor& x, const Tensor& positions, const Tensor& table, std::int64_t head_dim,
                     std::int64_t short_rows) {
  Tensor rows = positions;
  if (short_rows > 0) {
    const Tensor example = positions.eq(0).cumsum(0).sub(1);
    const Tensor last = positions.new_zeros(positions.sizes()).scatter_reduce(0, example, positions, "amax");
    rows =
        at::where(last.index_select(0, example).lt(short_rows), positions.add(table.size(0) - short_rows), positions);
  }
  const std::int64_t half = table.size(1) / 2;
  const Tensors turn = table.index_select(0, rows).unsqueeze(1).chunk(2, -1);
  const Tensors parts =
      widened(x).unflatten(1, {-1, head_dim}).split_with_sizes({half, half, head_dim - (2 * half)}, -1);
  const Tensor first = parts[0].mul(turn[0]).sub(parts[1].mul(turn[1]));
  const Tensor second = parts[1].mul(turn[0]).add(parts[0].mul(turn[1]));
  return at::cat({first, second, parts[2]}, -1).flatten(1).to(x.scalar_type());
}

}  // namespace aten

inline Tensors define(const op::Rotary& op, const EagerNode& node) {
  const Matrix& table = node.rotary_tables[op.rotation];
  return {aten::rotary(node[op.x], node.per_token(node.call.batch.positions), aten::view_of(table, node.device),
                       op.head_dim, table.rows - node.options.sequence_length)};
}

inline void launch(const op::Rotary& op, const PlacedNode& node) {
  const Matrix& table = node.rotary_tables[op.rotation];
  node.kernels.run(RotaryArgs{node[op.y], node[op.x], node.call.batch.positions, table, op.head_dim, op.inverse,
                              table.rows - node.model.options.sequence_length});
}

inline void check(For<RotaryArgs> /*kernel*/, Trial& trial, int variant) {
  const std::int64_t head_dim = pick(variant, 64, 48, 22);
  const std::int64_t short_rows = pick(variant, 0, 9, 4);
  const Operand table = trial.random(40, pick(variant, 64, 16, 18), DType::f32);
  const std::vector<std::int32_t> positions = packed_positions({4, 10, 1, 9, 5});
  const Operand in = trial.random(std::ssize(positions), 3 * head_dim);
  const Operand out = trial.output(in.rows, in.columns);
  trial.kernels().run(RotaryArgs{out, in, trial.on_device(positions), table, head_dim, false, short_rows});
  const Tensor x = leaf(host(in));
  const Tensor rotated = aten::rotary(x, host(positions), host(table), head_dim, short_rows);
  compare(trial, "out", out, rotated);
  trial.kernels().run(RotaryArgs{in, in, trial.on_device(positions), table, head_dim, /*inverse=*/true, short_rows});
  rotated.backward(host(in));
  compare(trial, "the inverse in place", in, x.grad());
}

}  // namespace zt
