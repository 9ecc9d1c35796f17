#pragma once

#include "graph/rules.hpp"

namespace zt {
namespace op {

/// The parts' columns, side by side, and what they are to the whole.
inline Aliases views_of(const std::vector<ValueId>& parts, const Values& values, bool parts_are_outputs) {
  Aliases views;
  std::int64_t column = 0;
  for (const ValueId part : parts) {
    const auto slot = static_cast<std::uint16_t>(views.size());
    views.push_back(parts_are_outputs ? Alias{In{0}, Out{slot}, Alias::view, column}
                                      : Alias{In{slot}, Out{0}, Alias::view, -column});
    column += values[part].columns;
  }
  return views;
}

inline std::int64_t total_columns(const std::vector<ValueId>& parts, const Values& values) {
  std::int64_t columns = 0;
  for (const ValueId part : parts) columns += values[part].columns;
  return columns;
}

/// Its inputs are the parts.
struct Join {
  static constexpr Out whole{0};
  static constexpr Traits traits{"join", Reach::token, Selective::recomputes, no_addend};

  static bool fits(const NodeView& node) { return total_columns(node.node.inputs, node.values) == node.columns(whole); }
  static Aliases aliases(const NodeView& node) { return views_of(node.node.inputs, node.values, false); }
  static Cost cost(const SizedNode& /*node*/) { return {}; }
};

/// Its outputs are the whole's columns, part by part.
struct Split {
  static constexpr In whole{0};
  static constexpr Traits traits{"split", Reach::token, Selective::follows_input, no_addend};

  static bool fits(const NodeView& node) {
    return total_columns(node.node.outputs, node.values) == node.columns(whole);
  }
  static Aliases aliases(const NodeView& node) { return views_of(node.node.outputs, node.values, true); }
  static Cost cost(const SizedNode& /*node*/) { return {}; }
  static Saved saved(const SizedNode& /*node*/) { return {}; }
  static void spread(Spreading& node) {
    std::vector<std::int64_t> widths;
    widths.reserve(node.node.outputs.size());
    for (std::size_t part = 0; part < node.node.outputs.size(); ++part)
      widths.push_back(node.columns(static_cast<Out>(part)));
    const Spread spread = node.of(whole);
    if (spread.sections != widths) return node.by_token();
    for (std::size_t part = 0; part < widths.size(); ++part) node.give(static_cast<Out>(part), {spread.kind});
  }
  static void differentiate(const Backward& backward) {
    Node join(Join{}, {{Join::whole, backward[whole]}});
    for (std::size_t part = 0; part < backward.node.outputs.size(); ++part) {
      join.inputs.push_back(backward.gradient(static_cast<Out>(part)));
    }
    backward.emit(std::move(join));
  }

  static Node of(ValueId from, std::vector<ValueId> parts) {
    Node node(Split{}, {{whole, from}});
    node.outputs = std::move(parts);
    return node;
  }
};

}  // namespace op

/// Cuts the columns into parts of these widths.
inline std::vector<Value> split(Value x, const std::vector<std::int64_t>& widths) {
  std::vector<Value> parts;
  std::vector<ValueId> ids;
  ids.reserve(widths.size());
  for (const std::int64_t width : widths) ids.push_back(parts.emplace_back(x.builder->activation(width)).id);
  x.builder->add(op::Split::of(x.id, std::move(ids)));
  return parts;
}

}  // namespace zt
