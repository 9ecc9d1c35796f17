#pragma once

#include "graph/rules.hpp"

namespace zt {
namespace op {

struct Lookup {
  bool by_position = false;         ///< Looks up each token's position in place of its id.
  std::int32_t padding_index = -1;  ///< This row gets no gradient.
  bool cut = false;                 ///< A rank has some of the table's rows, and takes the others to be zero.
};

struct EmbeddingBackward : Lookup {
  static constexpr In y_gradient{0};
  static constexpr Out table_gradient{0};
  static constexpr Traits traits{"embedding backward", Reach::place, Selective::recomputes, no_addend};

  static bool fits(const NodeView& node) { return node.all_have(node.columns(y_gradient), table_gradient); }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) { return node.lookup_for(y_gradient); }
};

/// y = the table's row for each token + addend
struct Embedding : Lookup {
  static constexpr In table{0}, addend{1};
  static constexpr Out y{0};
  static constexpr Traits traits{"embedding", Reach::place, Selective::recomputes, addend};

  static bool fits(const NodeView& node) { return node.all_have(node.columns(table), addend, y); }
  static Aliases aliases(const NodeView& /*node*/) { return {{addend, y, Alias::required}}; }
  static Cost cost(const SizedNode& node) { return node.lookup_for(y); }
  static Saved saved(const SizedNode& /*node*/) { return {}; }
  void spread(Spreading& node) const {
    if (by_position || node.ranks().tensor == 1) return node.by_token();
    node.node.op = Embedding{{.padding_index = padding_index, .cut = true}};
    node.cut(table, 0, {Spread::columns});
    node.give(y, {Spread::partial});
  }
  void differentiate(const Backward& backward) const {
    using Back = EmbeddingBackward;
    backward.emit({Back{*this}, {{Back::y_gradient, backward.gradient(y)}, {Back::table_gradient, backward[table]}}});
  }
};

}  // namespace op

inline Value embedding(const Scope& module, std::int64_t rows, std::int64_t columns, const op::Lookup& lookup = {}) {
  Builder& builder = *module.builder;
  Initializer start{Initializer::Kind::normal, builder.deviation()};
  if (lookup.padding_index >= 0) start.zeroed = Range{0, columns}.shifted(lookup.padding_index * columns);
  const ValueId table = builder.weight(module.path + ".weight", {rows, columns}, start);
  return builder.add({op::Embedding{lookup}, {{op::Embedding::table, table}}}, columns);
}

}  // namespace zt
