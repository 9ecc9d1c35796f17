#pragma once

#include "engine/ops/calls.hpp"

namespace zt {
namespace aten {

inline Tensors unzip(const Tensor& x, std::int64_t width) {
  const Tensors halves = x.unflatten(1, {-1, 2, width}).unbind(2);
  return {halves[0].flatten(1), halves[1].flatten(1)};
}

}  // namespace aten

inline Tensors define(const op::Unzip& op, const EagerNode& node) { return aten::unzip(node[op.whole], op.width); }

inline void launch(const op::Unzip& op, const PlacedNode& node) {
  node.kernels.run(UnzipArgs{node[op.whole], node[op.first], node[op.second], op.width});
}

inline void launch(const op::Zip& op, const PlacedNode& node) {
  node.kernels.run(UnzipArgs{node[op.whole], node[op.first], node[op.second], op.width, /*inverse=*/true});
}

inline void check(For<UnzipArgs> /*kernel*/, Trial& trial, int variant) {
  const std::int64_t width = pick(variant, 64, 24, 11);
  const Operand whole = trial.random(7, 6 * width);
  const Operand first = trial.output(7, 3 * width);
  const Operand second = trial.output(7, 3 * width);
  const Operand again = trial.output(7, 6 * width);
  trial.kernels().run(UnzipArgs{whole, first, second, width});
  trial.kernels().run(UnzipArgs{again, first, second, width, /*inverse=*/true});
  const Tensors halves = aten::unzip(host(whole), width);
  compare(trial, "first", first, halves[0]);
  compare(trial, "second", second, halves[1]);
  compare(trial, "the inverse", again, host(whole));
}

}  // namespace zt
