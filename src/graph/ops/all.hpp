#pragma once

// The list of ops.

#include <stdexcept>
#include <variant>

#include "graph/ops/activate.hpp"
#include "graph/ops/add.hpp"
#include "graph/ops/attention.hpp"
#include "graph/ops/balance.hpp"
#include "graph/ops/bias.hpp"
#include "graph/ops/column_sum.hpp"
#include "graph/ops/convolution.hpp"
#include "graph/ops/copy.hpp"
#include "graph/ops/cross_entropy.hpp"
#include "graph/ops/deal.hpp"
#include "graph/ops/decay.hpp"
#include "graph/ops/decode.hpp"
#include "graph/ops/delta_rule.hpp"
#include "graph/ops/dropout.hpp"
#include "graph/ops/embedding.hpp"
#include "graph/ops/experts.hpp"
#include "graph/ops/maximum.hpp"
#include "graph/ops/multiply.hpp"
#include "graph/ops/norm.hpp"
#include "graph/ops/pick.hpp"
#include "graph/ops/preference.hpp"
#include "graph/ops/product.hpp"
#include "graph/ops/redistribute.hpp"
#include "graph/ops/rotary.hpp"
#include "graph/ops/route.hpp"
#include "graph/ops/scale.hpp"
#include "graph/ops/split.hpp"

namespace zt {

template <ForModels... OfModels>
struct Ops {
  template <Compilable... OfTheCompiler>
  using With = std::variant<OfModels..., OfTheCompiler...>;
};

struct Op::Any {
  using OfModels =
      Ops<op::Activate, op::Add, op::Attention, op::Balance, op::Convolution, op::Copy, op::CrossEntropy, op::Decay,
          op::DeltaRule, op::Dropout, op::Embedding, op::Experts, op::Multiply, op::Norm, op::Pick, op::Preference,
          op::Product, op::Rotary, op::Route, op::Scale, op::Split, op::TokenLoss>;
  OfModels::With<op::ActivateBackward, op::AllGather, op::AllToAll, op::AttentionBackward, op::Bias, op::Collect,
                 op::ColumnSum, op::ConvolutionBackward, op::Deal, op::DecayBackward, op::Decode, op::DeltaRuleBackward,
                 op::EmbeddingBackward, op::ExpertsBackward, op::Join, op::Maximum, op::NormBackward,
                 op::PartialSoftmax, op::ReduceScatter, op::RouteBackward, op::SinksBackward>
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
    if constexpr (ForModels<Kind>) return visitor(kind);
    throw std::logic_error("a model uses only ops that have all of the rules");
  });
}

}  // namespace zt
