#pragma once

#include <ATen/ops/stack.h>

#include "engine/ops/calls.hpp"

namespace zt {
namespace aten {

/// The fp32 values of blocks of NF4, given as bytes.
inline Tensor decode(const Tensor& bytes, int block) {
  const Tensor blocks = bytes.view({-1, nf4_bytes(block, block)});
  const Tensor pairs = blocks.slice(1, sizeof(float)).to(at::kLong);
  const Tensor codes =
      at::stack({pairs.bitwise_right_shift(4), pairs.bitwise_and(15)}, 2).flatten(1).narrow(1, 0, block);
  const Tensor levels = view_of(nf4_levels.data(), at::kFloat, std::ssize(nf4_levels), {}).to(bytes.device());
  return levels.take(codes).mul(blocks.view(at::kFloat).narrow(1, 0, 1)).flatten();
}

}  // namespace aten

inline void launch(const op::Decode& op, const PlacedNode& node) {
  const Matrix out = node[op.matrix];
  node.kernels.run(DecodeArgs{
      {out.data, out.dtype, out.rows * out.columns}, static_cast<const std::byte*>(node[op.weight].data), op.block});
}

inline void check(For<DecodeArgs> /*kernel*/, Trial& trial, int variant) {
  for (const int block : {pick(variant, 64, 16, 4), pick(variant, 32, 8, 1)}) {
    const Operand out = trial.output(1, std::int64_t{block} * pick(variant, 70, 3, 41));
    std::vector<float> values(out.columns);
    fill_normal(block, 0, 1, values);
    std::vector<std::byte> blocks(nf4_bytes(out.columns, block));
    encode_nf4(values, {0, out.columns}, block, blocks.data());
    trial.kernels().run(DecodeArgs{out.elements(), trial.on_device(blocks), block});
    compare(trial, "out", out, aten::decode(aten::view_of(blocks.data(), at::kByte, std::ssize(blocks), {}), block));
  }
}

}  // namespace zt
