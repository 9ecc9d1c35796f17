#pragma once

#include "graph/rules.hpp"

namespace zt {
namespace op {

/// The gradient of a convolution's weight.
struct ConvolutionBackward {
  static constexpr In y_gradient{0}, x{1};
  static constexpr Out weight_gradient{0};
  static constexpr Traits traits{"convolution backward", Reach::sequence, Selective::recomputes, no_addend};

  static bool fits(const NodeView& node) {
    return node.all_have(node.columns(x), y_gradient) && node.columns(weight_gradient) % node.columns(x) == 0;
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) {
    return {2.0 * static_cast<double>(node.options.tokens() * node.columns(weight_gradient))};
  }
};

/// Each column of y is a weighted sum of that column of x over the last few tokens of the same example.
struct Convolution {
  static constexpr In x{0}, weight{1};
  static constexpr Out y{0};
  static constexpr Traits traits{"convolution", Reach::sequence, Selective::recomputes, no_addend};
  bool transposed = false;  ///< Over the next few tokens, which makes it its own backward.

  static bool fits(const NodeView& node) {
    return node.all_have(node.columns(x), y) && node.columns(weight) % node.columns(x) == 0;
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) {
    return {2.0 * static_cast<double>(node.options.tokens() * node.columns(weight))};
  }
  static Saved saved(const SizedNode& node) {
    return {.other_bytes = node.options.tokens() * node.columns(weight) * size_of(DType::f32)};
  }
  static void spread(Spreading& node) {
    const Spread by_head{Spread::heads, node.of(x).sections};
    for (const std::int64_t section : by_head.sections) node.require({"channels of a convolution", section});
    node.take(x, by_head);
    node.cut(weight, 0, by_head);
    node.give(y, by_head);
  }
  static void differentiate(const Backward& backward) {
    using Back = ConvolutionBackward;
    const ValueId dy = backward.gradient(y);
    if (backward.if_needed(weight))
      backward.emit(
          {Back{}, {{Back::y_gradient, dy}, {Back::x, backward[x]}, {Back::weight_gradient, backward[weight]}}});
    if (backward.if_needed(x))
      backward.emit({Convolution{true}, {{x, dy}, {weight, backward[weight]}, {y, backward[x]}}});
  }
};

}  // namespace op

inline Value causal_convolution(const Scope& module, Value x, std::int64_t taps) {
  using op::Convolution;
  Builder& builder = *x.builder;
  const ValueId weight = builder.flat_weight(module.path + ".weight", {x.columns, 1, taps},
                                             {Initializer::Kind::normal, builder.deviation()});
  return builder.add({Convolution{}, {{Convolution::x, x.id}, {Convolution::weight, weight}}}, x.columns);
}

}  // namespace zt
