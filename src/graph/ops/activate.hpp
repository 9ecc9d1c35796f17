#pragma once

#include "graph/rules.hpp"
#include "support/activation.hpp"

namespace zt {
namespace op {

struct ActivateBackward {
  static constexpr In y_gradient{0}, x{1}, factor{2};
  static constexpr Out x_gradient{0}, factor_gradient{1}, maximum{2};
  static constexpr std::array measured{x_gradient, factor_gradient};
  static constexpr Traits traits{"activate backward", Reach::token, Selective::recomputes, no_addend};
  Activation function = Activation::identity;

  static bool fits(const NodeView& node) {
    return node.all_have(node.columns(x), y_gradient, factor, x_gradient, factor_gradient);
  }
  static Aliases aliases(const NodeView& /*node*/) {
    return {{x, x_gradient, Alias::allowed},
            {factor, factor_gradient, Alias::allowed},
            {y_gradient, x_gradient, Alias::allowed}};
  }
  static Cost cost(const SizedNode& node) { return node.pass_over(x); }
};

/// y = function(x) * factor. Only fusion gives it a factor.
struct Activate {
  static constexpr In x{0}, factor{1};
  static constexpr Out y{0}, maximum{1};
  static constexpr std::array measured{y};
  static constexpr Traits traits{"activate", Reach::token, Selective::recomputes, no_addend};
  Activation function = Activation::identity;

  static bool fits(const NodeView& node) { return node.all_have(node.columns(x), factor, y); }
  static Aliases aliases(const NodeView& /*node*/) { return {{x, y, Alias::allowed}, {factor, y, Alias::allowed}}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(x); }
  static Saved saved(const SizedNode& /*node*/) { return {{x}}; }
  static void spread(Spreading& node) { node.in_runs_of(1); }
  void differentiate(const Backward& backward) const {
    using Back = ActivateBackward;
    backward.emit({Back{function},
                   {{Back::y_gradient, backward.gradient(y)},
                    {Back::x, backward[x]},
                    {Back::factor, backward[factor]},
                    {Back::x_gradient, backward[x]},
                    {Back::factor_gradient, backward[factor]}}});
  }
};

}  // namespace op

inline Value activate(Activation function, Value x) {
  return x.builder->add({op::Activate{function}, {{op::Activate::x, x.id}}}, x.columns);
}

}  // namespace zt
