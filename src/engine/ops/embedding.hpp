#pragma once

#include <ATen/ops/embedding.h>
#include "engine/ops/calls.hpp"

namespace zt {

inline const std::int32_t* indices_of(const op::Lookup& lookup, const MicroBatch& batch) {
  return lookup.by_position ? batch.positions : batch.tokens;
}

inline Tensors define(const op::Embedding& op, const EagerNode& node) {
  return {at::embedding(node[op.table], node.per_token(indices_of(op, node.call.batch)), op.padding_index)};
}

inline TablePart part_of(const op::Lookup& lookup, const Matrix& table, const PlacedNode& node) {
  return {lookup.cut, lookup.cut ? node.tensor_rank() * table.rows : 0};
}

inline void launch(const op::Embedding& op, const PlacedNode& node) {
  node.kernels.run(EmbeddingArgs{node[op.y], node[op.table], indices_of(op, node.call.batch) + node.first_token(op.y),
                                 static_cast<bool>(node[op.addend]), part_of(op, node[op.table], node)});
}

inline void launch(const op::EmbeddingBackward& op, const PlacedNode& node) {
  const Matrix table = node[op.table_gradient];
  node.kernels.run(EmbeddingBackwardArgs{
      node[op.y_gradient], table, indices_of(op, node.call.batch) + node.first_token(op.y_gradient),
      node.accumulates(op.table_gradient), op.padding_index, part_of(op, table, node)});
}

inline void check(For<EmbeddingArgs> /*kernel*/, Trial& trial, int variant) {
  const Operand table = trial.random(50, pick(variant, 64, 24, 21));
  const auto indices = trial.random_indices(37, table.rows);
  const bool accumulate = variant == 1;
  const Operand rows = trial.output(37, table.columns, trial.dtype(), accumulate);
  for (const Range part : {Range{0, 20}, Range{20, table.rows}}) {
    trial.kernels().run(EmbeddingArgs{rows,
                                      table.block(part, {0, table.columns}),
                                      trial.on_device(indices),
                                      accumulate || part.begin > 0,
                                      {true, part.begin}});
  }
  compare_sum(trial, "rows", rows, at::embedding(host(table), host(indices), -1));
}

inline void check(For<EmbeddingBackwardArgs> /*kernel*/, Trial& trial, int variant) {
  const Operand rows = trial.random(pick(variant, 300, 64, 131), pick(variant, 64, 24, 21));
  const bool accumulate = variant != 2;
  const Operand gradient = trial.output(90, rows.columns, variant == 1 ? trial.dtype() : DType::f32, accumulate);
  const auto indices = trial.random_indices(rows.rows, gradient.rows);
  const std::int32_t padding_index = variant == 0 ? -1 : indices[3];
  for (const Range part : {Range{0, 40}, Range{40, gradient.rows}}) {
    trial.kernels().run(EmbeddingBackwardArgs{rows,
                                              gradient.block(part, {0, rows.columns}),
                                              trial.on_device(indices),
                                              accumulate,
                                              padding_index,
                                              {true, part.begin}});
  }
  const Tensor table = leaf(host(gradient).zero_());
  at::embedding(table, host(indices), padding_index).backward(host(rows));
  compare_sum(trial, "table", gradient, table.grad());
}

}  // namespace zt
