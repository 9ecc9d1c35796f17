#pragma once

#include <ATen/ops/cat.h>
#include "engine/ops/calls.hpp"

namespace zt {
namespace aten {

/// `table` is [positions, head_dim]: the cosines, then the sines.
inline at::Tensor rotary(const at::Tensor& x, const at::Tensor& positions, const at::Tensor& table) {
  const std::vector<at::Tensor> turn = table.index_select(0, positions).unsqueeze(1).chunk(2, -1);
  const std::vector<at::Tensor> halves = widened(x).unflatten(1, {-1, table.size(1)}).chunk(2, -1);
  const at::Tensor first = halves[0].mul(turn[0]).sub(halves[1].mul(turn[1]));
  const at::Tensor second = halves[1].mul(turn[0]).add(halves[0].mul(turn[1]));
  return at::cat({first, second}, -1).flatten(1).to(x.scalar_type());
}

}  // namespace aten

inline Tensors define(const op::Rotary& op, const EagerNode& node) {
  return {aten::rotary(node[op.x], node.per_token(node.call.batch.positions),
                       aten::view_of(node.rotary_table, node.device))};
}

inline void launch(const op::Rotary& op, const PlacedNode& node) {
  node.kernels.run(RotaryArgs{node[op.y], node[op.x], node.call.batch.positions, node.rotary_table, op.inverse});
}

inline void check(For<RotaryArgs> /*kernel*/, Trial& trial, int variant) {
  const std::int64_t head_dim = pick(variant, 64, 48, 22);
  const Operand table = trial.random(40, head_dim, DType::f32);
  const Operand in = trial.random(29, 3 * head_dim);
  const Operand out = trial.output(in.rows, in.columns);
  const auto positions = trial.random_indices(in.rows, table.rows);
  trial.kernels().run(RotaryArgs{out, in, trial.on_device(positions), table});
  const Tensor x = leaf(host(in));
  const Tensor rotated = aten::rotary(x, host(positions), host(table));
  compare(trial, "out", out, rotated);
  trial.kernels().run(RotaryArgs{in, in, trial.on_device(positions), table, /*inverse=*/true});
  rotated.backward(host(in));
  compare(trial, "the inverse in place", in, x.grad());
}

}  // namespace zt
