#pragma once

#include <algorithm>
#include <utility>
#include "graph/ops/bias.hpp"
#include "graph/ops/column_sum.hpp"
#include "graph/ops/copy.hpp"
#include "graph/rules.hpp"
#include "support/fp8.hpp"

namespace zt {

/// Which side of a linear layer may be shared out. A pair of layers, the first cut by output and the second by input,
/// needs no transfer between them.
enum class CutBy : std::uint8_t { nothing, output, input, vocabulary };

namespace op {

/// y = scale * a x b + bias + addend. With transpose_a, y is a weight's gradient; otherwise b is a weight.
/// Compiled in fp8, it also takes its operands' largest magnitudes, and room for their rounded copies.
struct Product {
  static constexpr In a{0}, b{1}, bias{2}, addend{3}, a_maximum{4}, b_maximum{5};
  static constexpr Out y{0}, room{1};
  static constexpr Traits traits{"product", Reach::token, Selective::keeps, addend};
  bool transpose_a = false;
  bool transpose_b = false;
  float scale = 1;
  CutBy cut = CutBy::nothing;
  std::vector<std::int64_t> sections;  ///< Of an output that is several side by side.
  Fp8 fp8 = Fp8::off;

  [[nodiscard]] bool fits(const NodeView& node) const {
    if (fp8 != Fp8::off && !(node.has(a_maximum) && node.has(b_maximum) && node.has(room))) return false;
    // The gradient of a weight of one row may be a passing value.
    if (transpose_a)
      return node.columns(b) == node.columns(y) && node.columns(a) == std::max<std::int64_t>(node.rows(y), 1);
    const auto [in, out] =
        transpose_b ? std::pair(node.columns(b), node.rows(b)) : std::pair(node.rows(b), node.columns(b));
    return node.columns(a) == in && node.all_have(out, bias, addend, y);
  }
  static Aliases aliases(const NodeView& /*node*/) { return {{addend, y, Alias::required}}; }
  [[nodiscard]] Cost cost(const SizedNode& node) const {
    // On a GPU, an fp8 product that is added to something passes through fp32.
    const bool passes = fp8 != Fp8::off && node.options.gpu && (transpose_a || node.has(addend));
    return {2.0 * static_cast<double>(node.elements(a) * node.columns(y)),
            passes ? node.elements(y) * size_of(DType::f32) : 0,
            fp8 == Fp8::off || node.phase == Phase::evaluate ? Arithmetic::product : Arithmetic::fp8_product};
  }
  static Saved saved(const SizedNode& node) {
    return {.inputs = {a}, .widens_weights = node.is_16_bit() && !node.options.gpu};
  }

  void spread(Spreading& node) const {
    const Spread outputs{Spread::columns, sections.empty() ? std::vector{node.columns(y)} : sections};
    const int ranks = node.ranks().tensor;
    const auto divides = [&](std::int64_t section) { return section % ranks == 0; };
    if (cut == CutBy::input)
      node.require({"input columns of an MLP's or attention's last layer", node.columns(a),
                    Divisibility::Rule::multiple_of_tensor});
    if (cut == CutBy::input && ranks > 1) return spread_by_input(node);
    if (cut == CutBy::vocabulary || (cut == CutBy::output && std::ranges::all_of(outputs.sections, divides))) {
      node.take(a, {Spread::gathered});
      node.cut(b, transpose_b ? 0 : 1, outputs);
      node.cut(bias, 0, outputs);
      return node.give(y, outputs);
    }
    node.take(a, {});
    node.give(y, {Spread::tokens, sections});
  }

  void spread_by_input(Spreading& node) const {
    node.take(a, {Spread::columns});
    node.cut(b, transpose_b ? 1 : 0, {Spread::columns});
    if (!node.node[bias]) return node.give(y, {Spread::partial});
    const ValueId terms = node.temporary(ValueInfo::Kind::activation, node.columns(y), node.ranks().tensor);
    Node biased(Bias{}, {{Bias::x, terms}, {Bias::bias, node.node[bias]}, {Bias::y, node.node[y]}});
    node.node.bind({bias, {}});
    node.node.bind({y, terms});
    node.give(y, {Spread::partial});
    node.then(std::move(biased));
    node.by_token();
  }

  void differentiate(const Backward& backward) const {
    ValueId dy = backward.gradient(y);
    if (ValueInfo narrow = backward.shape(dy); narrow.kind == ValueInfo::Kind::statistic) {
      narrow.kind = ValueInfo::Kind::activation;
      const ValueId wide = std::exchange(dy, backward.temporary(narrow));
      backward.emit(Copy::of(wide, dy));
    }
    const auto with_gradient = [&](bool in_a) {
      const Fp8 which = in_a ? Fp8::a_is_gradient : Fp8::b_is_gradient;
      return fp8 == Fp8::off ? fp8 : which;
    };
    // The weight's gradient comes first, because it is often the last reader of a.
    if (const ValueId weight = backward.if_needed(b)) {
      const auto [left, right] = transpose_b ? std::pair(dy, backward[a]) : std::pair(backward[a], dy);
      backward.emit({Product{.transpose_a = true, .scale = scale, .fp8 = with_gradient(transpose_b)},
                     {{a, left}, {b, right}, {y, weight}}});
    }
    if (backward.if_needed(bias)) backward.emit({ColumnSum{}, {{ColumnSum::x, dy}, {ColumnSum::sum, backward[bias]}}});
    if (backward.if_needed(a)) {
      backward.emit({Product{.transpose_b = !transpose_b, .scale = scale, .fp8 = with_gradient(true)},
                     {{a, dy}, {b, backward[b]}, {y, backward[a]}}});
    }
  }
};

}  // namespace op

struct LinearOptions {
  bool bias = false;
  bool transposed = false;  ///< The weight is [in, out], as GPT-2's Conv1D keeps it.
  float deviation = 0;      ///< 0 takes the builder's.
  CutBy cut = CutBy::nothing;
  std::vector<std::int64_t> sections;  ///< Of an output that will be split.
  bool fp32_result = false;
};

inline Value linear(const Scope& module, Value x, std::int64_t columns, const LinearOptions& options = {}) {
  using op::Product;
  Builder& builder = *x.builder;
  const Initializer start{Initializer::Kind::normal, options.deviation > 0 ? options.deviation : builder.deviation()};
  std::vector<std::int64_t> shape{columns, x.columns};
  if (options.transposed) std::swap(shape[0], shape[1]);
  const ValueId weight = builder.weight(module.path + ".weight", std::move(shape), start);
  const ValueId bias = options.bias ? builder.weight(module.path + ".bias", {columns}, {}) : ValueId();
  const Value y = options.fp32_result ? builder.statistic(columns) : builder.activation(columns);
  builder.add({Product{.transpose_b = !options.transposed, .cut = options.cut, .sections = options.sections},
               {{Product::a, x.id}, {Product::b, weight}, {Product::bias, bias}, {Product::y, y.id}}});
  return y;
}

}  // namespace zt
