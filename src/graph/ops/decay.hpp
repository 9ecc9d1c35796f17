#pragma once

#include "graph/ops/column_sum.hpp"
#include "graph/rules.hpp"

namespace zt {
namespace op {

/// `log_rate_terms` are each token's share of log_rate's gradient.
struct DecayBackward {
  static constexpr In x{0}, log_rate{1}, bias{2}, y_gradient{3};
  static constexpr Out x_gradient{0}, log_rate_terms{1};
  static constexpr Traits traits{"decay backward", Reach::token, Selective::recomputes, no_addend};

  static bool fits(const NodeView& node) {
    return node.all_have(node.columns(x), log_rate, bias, y_gradient, x_gradient, log_rate_terms);
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(x); }
};

/// y = -exp(log_rate) * softplus(x + bias), in fp32: the logarithm of the share of a state that outlasts a token.
struct Decay {
  static constexpr In x{0}, log_rate{1}, bias{2};
  static constexpr Out y{0};
  static constexpr Traits traits{"decay", Reach::token, Selective::recomputes, no_addend};

  static bool fits(const NodeView& node) { return node.all_have(node.columns(x), log_rate, bias, y); }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(x); }
  static Saved saved(const SizedNode& node) { return {.other_bytes = 2 * node.elements(x) * size_of(DType::f32)}; }
  static void spread(Spreading& node) {
    const Spread spread = node.in_runs_of(1);
    for (const In weight : {log_rate, bias}) node.cut(weight, 0, spread);
  }
  static void differentiate(const Backward& backward) {
    using Back = DecayBackward;
    const ValueId for_x = backward.temporary(backward.shape(backward[x]));
    const ValueId terms = backward.temporary(backward.shape(backward[y]));
    backward.emit({Back{},
                   {{x, backward[x]},
                    {log_rate, backward[log_rate]},
                    {bias, backward[bias]},
                    {Back::y_gradient, backward.gradient(y)},
                    {Back::x_gradient, for_x},
                    {Back::log_rate_terms, terms}}});
    for (const auto& [weight, summed] : {std::pair(log_rate, terms), std::pair(bias, for_x)}) {
      if (backward.if_needed(weight))
        backward.emit({ColumnSum{}, {{ColumnSum::x, summed}, {ColumnSum::sum, backward[weight]}}});
    }
    backward.pass_on(for_x, x);
  }
};

}  // namespace op

/// With Mamba's names for the two weights.
inline Value log_decay(const Scope& module, Value x) {
  using op::Decay;
  Builder& builder = *x.builder;
  const ValueId bias = builder.weight(module.path + ".dt_bias", {x.columns}, {.value = 1});
  const ValueId log_rate = builder.weight(module.path + ".A_log", {x.columns}, {Initializer::Kind::log_of_uniform, 16});
  const Value y = builder.statistic(x.columns);
  builder.add({Decay{}, {{Decay::x, x.id}, {Decay::log_rate, log_rate}, {Decay::bias, bias}, {Decay::y, y.id}}});
  return y;
}

}  // namespace zt
