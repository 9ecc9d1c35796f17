#pragma once

// What an op's file in this folder is given. Each has three parts:
//   define  its plain definition in ATen, which autograd can differentiate on any device and in any floating dtype.
//           Activations are [tokens, features]. Like the kernels, it computes 16 bits in fp32 and rounds once.
//   launch  the call of its kernel, for a compiled unit.
//   check   the doctor's comparison of the two.

#include <type_traits>
#include <vector>

#include "engine/aten.hpp"
#include "engine/doctor/trial_tensors.hpp"
#include "engine/unit_runner.hpp"
#include "graph/compile.hpp"
#include "graph/ops/all.hpp"

namespace zt {

/// A node under autograd.
struct EagerNode : NodeView {
  const UnitCall& call;
  const CompileOptions& options;
  DeviceAddress device;
  const Table<RotationId, Matrix>& rotary_tables;
  std::vector<Tensor>& side_losses;  ///< Scaled already, they join the gradient.
  std::vector<Tensor> inputs;

  /// Undefined for an input that is left out.
  Tensor operator[](In name) const { return has(name) ? inputs[static_cast<std::size_t>(name)] : Tensor(); }
  /// An fp32 result in the dtype that an output has.
  [[nodiscard]] Tensor rounded(Out name, const Tensor& result) const;
  [[nodiscard]] Tensor per_token(const std::int32_t* data) const;
  [[nodiscard]] aten::Mask draw(const Mask& mask) const;
};

/// A node's outputs, in order.
using Tensors = std::vector<Tensor>;

/// A compiled node, on one chunk of one call's tokens.
struct PlacedNode {
  const Node& node;
  const CompiledModel& model;
  const UnitCall& call;
  Range tokens;  ///< Of a rank's own.
  const Table<RotationId, Matrix>& rotary_tables;
  Kernels& kernels;

  /// Without data for an operand that is left out.
  Matrix operator[](auto name) const { return matrix_of(node[name]); }
  /// Of an fp32 operand of one element; null if it is left out.
  [[nodiscard]] float* number(auto name) const { return static_cast<float*>((*this)[name].data); }
  /// Whether an output is a parameter's gradient that already holds something.
  [[nodiscard]] bool accumulates(Out name) const;
  [[nodiscard]] DropoutMask draw(const Mask& mask, std::int64_t first) const;
  /// The place in the micro-batch of an operand's first row. In the head, each share's rows are only a chunk of its
  /// tokens.
  [[nodiscard]] std::int64_t first_token(auto name, int share = 0) const {
    const int shares = model.units[call.unit].values[node[name]].shares;
    return (((call.row_rank / shares * shares) + share) * model.options.own_tokens()) + tokens.begin;
  }
  [[nodiscard]] int tensor_rank() const { return call.row_rank % model.options.ranks.tensor; }
  /// Of the rows, as far as they are run.
  [[nodiscard]] std::int64_t sequence_length() const {
    return std::min(model.options.sequence_length, tokens.end * model.options.ranks.size());
  }
  [[nodiscard]] Matrix matrix_of(ValueId id) const;
};

/// Selects the check of one kernel.
template <class Args>
using For = std::type_identity<Args>;

}  // namespace zt
