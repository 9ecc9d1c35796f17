#pragma once

#include "graph/rules.hpp"

namespace zt {
namespace op {

struct Normalising {
  bool centered = false;  ///< Layer norm; otherwise RMS norm.
  float eps = 0;
  std::int64_t width = 0;  ///< Of the runs of columns that are normalised.
  float offset = 0;        ///< Added to the weight, or in its place if there is none.
};

/// Each of its outputs may be left out. The addend goes to x's gradient.
struct NormBackward : Normalising {
  static constexpr In y_gradient{0}, x{1}, weight{2}, addend{3};
  static constexpr Out x_gradient{0}, weight_gradient{1}, bias_gradient{2}, maximum{3};
  static constexpr std::array measured{x_gradient};
  static constexpr Traits traits{"norm backward", Reach::token, Selective::recomputes, addend};

  [[nodiscard]] bool fits(const NodeView& node) const {
    return node.all_have(node.columns(x), y_gradient, addend, x_gradient) &&
           node.all_have(width, weight, weight_gradient, bias_gradient) && node.columns(x) % width == 0;
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(x); }
};

/// sum = x + residual, and y = its norm * (weight + offset) + bias. Only fusion gives it a residual.
struct Norm : Normalising {
  static constexpr In x{0}, weight{1}, bias{2}, residual{3};
  static constexpr Out y{0}, sum{1}, maximum{2};
  static constexpr std::array measured{y};
  static constexpr Traits traits{"norm", Reach::token, Selective::recomputes, no_addend};

  [[nodiscard]] bool fits(const NodeView& node) const {
    return node.all_have(node.columns(x), residual, y, sum) && node.all_have(width, weight, bias) &&
           node.columns(x) % width == 0;
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(x); }
  static Saved saved(const SizedNode& node) {
    const std::int64_t wide_bytes = node.elements(x) * size_of(DType::f32);
    return node.is_16_bit() ? Saved{{}, 2 * wide_bytes} : Saved{{x}, wide_bytes};
  }
  void spread(Spreading& node) const { node.in_runs_of(width); }
  void differentiate(const Backward& backward) const {
    using Back = NormBackward;
    backward.emit({Back{*this},
                   {{Back::y_gradient, backward.gradient(y)},
                    {Back::x, backward[x]},
                    {Back::weight, backward[weight]},
                    {Back::x_gradient, backward.if_needed(x)},
                    {Back::weight_gradient, backward.if_needed(weight)},
                    {Back::bias_gradient, backward.if_needed(bias)}}});
  }
};

}  // namespace op

inline Value norm(const Scope& module, Value x, const op::Normalising& kind, std::string_view weight_name = "weight") {
  using op::Norm;
  Builder& builder = *x.builder;
  const ValueId weight = builder.weight((module / weight_name).path, {kind.width}, {.value = 1 - kind.offset});
  const ValueId bias = kind.centered ? builder.weight(module.path + ".bias", {kind.width}, {}) : ValueId();
  return builder.add({Norm{kind}, {{Norm::x, x.id}, {Norm::weight, weight}, {Norm::bias, bias}}}, x.columns);
}

/// Normalises runs of `width` columns; 0 is the whole row.
inline Value rms_norm(const Scope& module, Value x, float eps, std::int64_t width = 0) {
  return norm(module, x, {.eps = eps, .width = width > 0 ? width : x.columns});
}

/// Has no weight, and gives each run this root mean square.
inline Value plain_rms_norm(Value x, float eps, std::int64_t width, float size = 1) {
  return x.builder->add({op::Norm{{.eps = eps, .width = width, .offset = size}}, {{op::Norm::x, x.id}}}, x.columns);
}

inline Value layer_norm(const Scope& module, Value x, float eps) {
  return norm(module, x, {.centered = true, .eps = eps, .width = x.columns});
}

}  // namespace zt
