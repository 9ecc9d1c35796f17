#pragma once

#include "graph/rules.hpp"
#include "support/picking.hpp"

namespace zt {
namespace op {

/// y = columns that are picked from x, head by head, + addend
struct Pick {
  static constexpr In x{0}, addend{1};
  static constexpr Out y{0};
  static constexpr Traits traits{"pick", Reach::token, Selective::recomputes, addend};
  Picking picking;

  [[nodiscard]] bool fits(const NodeView& node) const {
    return node.all_have(node.columns(y), addend) && picking.relates(node.columns(x), node.columns(y));
  }
  static Aliases aliases(const NodeView& /*node*/) { return {{addend, y, Alias::allowed}}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(y); }
  static Saved saved(const SizedNode& /*node*/) { return {}; }
  void spread(Spreading& node) const {
    if (node.columns(x) / picking.from_width == node.columns(y) / picking.to_width) {
      node.in_runs_of(picking.from_width);
      return;
    }
    node.take(x, {Spread::gathered});
    node.give(y, {Spread::columns});
  }
  void differentiate(const Backward& backward) const {
    backward.emit({Pick{picking.reversed()}, {{x, backward.gradient(y)}, {y, backward[x]}}});
  }
};

}  // namespace op

/// The result has `heads` heads; x has as many, or one for all.
inline Value pick(Value x, std::int64_t heads, const Picking& picking) {
  return x.builder->add({op::Pick{picking}, {{op::Pick::x, x.id}}}, heads * picking.to_width);
}

/// Deals runs of `width` columns to two values in turn.
inline std::pair<Value, Value> unzip(Value x, std::int64_t width) {
  const auto run = static_cast<std::int32_t>(width);
  const Value first = pick(x, x.columns / (2 * width), {2 * run, run, {{{0, 0, run}}}});
  return {first, pick(x, x.columns / (2 * width), {2 * run, run, {{{run, 0, run}}}})};
}

}  // namespace zt
