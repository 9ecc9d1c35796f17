#pragma once

// The list of ops.

#include <stdexcept>
#include <variant>

#include "graph/ops/activate.hpp"
#include "graph/ops/add.hpp"
#include "graph/ops/attention.hpp"
#include "graph/ops/column_sum.hpp"
#include "graph/ops/convolution.hpp"
#include "graph/ops/copy.hpp"
#include "graph/ops/cross_entropy.hpp"
#include "graph/ops/decay.hpp"
#include "graph/ops/delta_rule.hpp"
#include "graph/ops/dropout.hpp"
#include "graph/ops/embedding.hpp"
#include "graph/ops/multiply.hpp"
#include "graph/ops/norm.hpp"
#include "graph/ops/product.hpp"
#include "graph/ops/rotary.hpp"
#include "graph/ops/scale.hpp"
#include "graph/ops/split.hpp"
#include "graph/ops/unzip.hpp"

namespace zt {

template <Differentiable... ForModels>
struct Ops {
  template <Compilable... ForTheCompiler>
  using With = std::variant<ForModels..., ForTheCompiler...>;
};

struct Op::Any {
  using ForModels =
      Ops<op::Activate, op::Add, op::Attention, op::Convolution, op::CrossEntropy, op::Decay, op::DeltaRule,
          op::Dropout, op::Embedding, op::Multiply, op::Norm, op::Product, op::Rotary, op::Scale, op::Split, op::Unzip>;
  ForModels::With<op::ActivateBackward, op::AttentionBackward, op::ColumnSum, op::ConvolutionBackward, op::Copy,
                  op::DecayBackward, op::DeltaRuleBackward, op::EmbeddingBackward, op::Join, op::NormBackward, op::Zip>
      kind;
};

template <class Kind>
  requires requires { Kind::traits; }
Op::Op(const Kind& kind) : any_(std::make_shared<Any>(Any{kind})) {}

template <class Kind>
const Kind* Op::as() const {
  return std::get_if<Kind>(&any_->kind);
}

template <class Visitor>
auto Op::visit(const Visitor& visitor) const {
  return std::visit(visitor, any_->kind);
}

/// Calls visitor(kind) for an op that a model has used.
template <class Result>
Result visit_model_op(const Op& op, const auto& visitor) {
  return op.visit([&]<class Kind>(const Kind& kind) -> Result {
    if constexpr (Differentiable<Kind>) return visitor(kind);
    throw std::logic_error("a model uses only ops that have a gradient rule");
  });
}

}  // namespace zt
