#pragma once

#include <algorithm>
#include <utility>
#include "graph/ops/column_sum.hpp"
#include "graph/rules.hpp"

namespace zt {
namespace op {

/// y = scale * a x b + bias + addend. With transpose_a, y is a weight's gradient; otherwise b is a weight.
struct Product {
  static constexpr In a{0}, b{1}, bias{2}, addend{3};
  static constexpr Out y{0};
  static constexpr Traits traits{"product", Reach::token, Selective::keeps, addend};
  bool transpose_a = false;
  bool transpose_b = false;
  float scale = 1;

  [[nodiscard]] bool fits(const NodeView& node) const {
    // The gradient of a weight of one row may be a passing value.
    if (transpose_a)
      return node.columns(b) == node.columns(y) && node.columns(a) == std::max<std::int64_t>(node.rows(y), 1);
    const auto [in, out] =
        transpose_b ? std::pair(node.columns(b), node.rows(b)) : std::pair(node.rows(b), node.columns(b));
    return node.columns(a) == in && node.all_have(out, bias, addend, y);
  }
  static Aliases aliases(const NodeView& /*node*/) { return {{addend, y, Alias::required}}; }
  static Cost cost(const SizedNode& node) { return {2.0 * static_cast<double>(node.elements(a) * node.columns(y))}; }
  static Saved saved(const SizedNode& node) {
    return {.inputs = {a}, .widens_weights = node.is_16_bit() && !node.options.gpu};
  }

  void differentiate(const Backward& backward) const {
    const ValueId dy = backward.gradient(y);
    // The weight's gradient comes first, because it is often the last reader of a.
    if (const ValueId weight = backward.if_needed(b)) {
      const auto [left, right] = transpose_b ? std::pair(dy, backward[a]) : std::pair(backward[a], dy);
      backward.emit({Product{.transpose_a = true, .scale = scale}, {{a, left}, {b, right}, {y, weight}}});
    }
    if (backward.if_needed(bias)) backward.emit({ColumnSum{}, {{ColumnSum::x, dy}, {ColumnSum::sum, backward[bias]}}});
    if (backward.if_needed(a)) {
      backward.emit(
          {Product{.transpose_b = !transpose_b, .scale = scale}, {{a, dy}, {b, backward[b]}, {y, backward[a]}}});
    }
  }
};

}  // namespace op

struct LinearOptions {
  bool bias = false;
  bool transposed = false;  ///< The weight is [in, out], as GPT-2's Conv1D keeps it.
  float deviation = 0;      ///< 0 takes the builder's.
};

inline Value linear(const Scope& module, Value x, std::int64_t columns, const LinearOptions& options = {}) {
  using op::Product;
  Builder& builder = *x.builder;
  const Initializer start{Initializer::Kind::normal, options.deviation > 0 ? options.deviation : builder.deviation()};
  std::vector<std::int64_t> shape{columns, x.columns};
  if (options.transposed) std::swap(shape[0], shape[1]);
  const ValueId weight = builder.weight(module.path + ".weight", std::move(shape), start);
  const ValueId bias = options.bias ? builder.weight(module.path + ".bias", {columns}, {}) : ValueId();
  return builder.add(
      {Product{.transpose_b = !options.transposed}, {{Product::a, x.id}, {Product::b, weight}, {Product::bias, bias}}},
      columns);
}

}  // namespace zt
