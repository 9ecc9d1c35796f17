#pragma once

#include "graph/rules.hpp"
#include "support/delta_sizes.hpp"

namespace zt {
namespace op {

/// The gated delta rule. Each value head has a state S, [key_dim, value_dim], which is zero before an example. For
/// each token, S *= exp(log_decay); then S += key x strength * (value - key S); and y = query S.
struct DeltaHeads {
  static constexpr In query{0}, key{1}, value{2}, log_decay{3}, strength{4};
  std::int64_t key_dim = 0;

  [[nodiscard]] bool has_whole_heads(const NodeView& node) const {
    const std::int64_t heads = node.columns(log_decay);
    return node.all_have(node.columns(key), query) && node.all_have(heads, strength) &&
           node.columns(key) % key_dim == 0 && heads % (node.columns(key) / key_dim) == 0 &&
           node.columns(value) % heads == 0;
  }

  [[nodiscard]] DeltaSizes sizes(const SizedNode& node) const {
    const std::int64_t heads = node.columns(log_decay);
    return {node.options.rows, node.options.sequence_length, node.columns(key) / key_dim, heads,
            key_dim,           node.columns(value) / heads};
  }

  /// The backward pass computes the states again.
  [[nodiscard]] Cost cost_of(const SizedNode& node, bool backward) const {
    const DeltaSizes size = sizes(node);
    const std::int64_t within_chunk =
        DeltaSizes::chunk * (((backward ? 6 : 2) * key_dim) + ((backward ? 5 : 2) * size.value_dim));
    const std::int64_t with_state = (backward ? 8 : 3) * key_dim * size.value_dim;
    return {2.0 * static_cast<double>(node.elements(log_decay)) * static_cast<double>(within_chunk + with_state),
            node.options.gpu ? size.gpu_floats(backward) * size_of(DType::f32) : 0, Arithmetic::fp32_attention};
  }
};

struct DeltaRuleBackward : DeltaHeads {
  static constexpr In y_gradient{5};
  static constexpr Out query_gradient{0}, key_gradient{1}, value_gradient{2}, log_decay_gradient{3},
      strength_gradient{4};
  static constexpr Traits traits{"delta rule backward", Reach::sequence, Selective::recomputes, no_addend};

  [[nodiscard]] bool fits(const NodeView& node) const {
    return has_whole_heads(node) && node.all_have(node.columns(key), query_gradient, key_gradient) &&
           node.all_have(node.columns(value), y_gradient, value_gradient) &&
           node.all_have(node.columns(strength), log_decay_gradient, strength_gradient);
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  [[nodiscard]] Cost cost(const SizedNode& node) const { return cost_of(node, true); }
};

struct DeltaRule : DeltaHeads {
  static constexpr Out y{0};
  static constexpr Traits traits{"delta rule", Reach::sequence, Selective::keeps, no_addend};

  [[nodiscard]] bool fits(const NodeView& node) const {
    return has_whole_heads(node) && node.all_have(node.columns(value), y);
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  [[nodiscard]] Cost cost(const SizedNode& node) const { return cost_of(node, false); }

  [[nodiscard]] Saved saved(const SizedNode& node) const {
    constexpr std::int64_t chunk = DeltaSizes::chunk;
    const DeltaSizes size = sizes(node);
    const std::int64_t floats =
        (chunk * ((6 * chunk) + (6 * key_dim) + (3 * size.value_dim))) + (key_dim * size.value_dim);
    return {.other_bytes = size.rows * size.value_heads * size.chunks() * floats * size_of(DType::f32)};
  }

  void spread(Spreading& node) const {
    node.require({"key heads of linear attention", node.columns(key) / key_dim});
    for (const In operand : {query, key, value, log_decay, strength}) node.take(operand, {Spread::heads});
    node.give(y, {Spread::heads});
  }

  void differentiate(const Backward& backward) const {
    using Back = DeltaRuleBackward;
    Node node(Back{*this}, {{Back::y_gradient, backward.gradient(y)}});
    for (const In operand : {query, key, value, log_decay, strength}) {
      node.bind({operand, backward[operand]});
      node.bind({static_cast<Out>(operand), backward[operand]});
    }
    backward.emit(std::move(node));
  }
};

}  // namespace op

/// `decay` and `strength` have a column for each value head. Several of those may share a key head.
inline Value delta_rule(Value query, Value key, Value value, Value decay, Value strength, std::int64_t key_dim) {
  using op::DeltaRule;
  return query.builder->add({DeltaRule{{key_dim}},
                             {{DeltaRule::query, query.id},
                              {DeltaRule::key, key.id},
                              {DeltaRule::value, value.id},
                              {DeltaRule::log_decay, decay.id},
                              {DeltaRule::strength, strength.id}}},
                            value.columns);
}

}  // namespace zt
