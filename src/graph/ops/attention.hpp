#pragma once

#include <algorithm>
#include "graph/ops/column_sum.hpp"
#include "graph/rules.hpp"

namespace zt {
namespace op {

/// Causal attention, which stays within each packed example.
struct Attending {
  static constexpr In query{0}, key{1}, value{2};
  std::int64_t head_dim = 0;
  std::int64_t window = 0;  ///< 0 is no limit.
  float scale = 1;
  Mask mask;

  /// What it asks of a GPU.
  [[nodiscard]] AttentionProblem problem(const SizedNode& node) const {
    const CompileOptions& options = node.options;
    return {.dtype = options.dtype,
            .rows = options.rows,
            .sequence_length = options.sequence_length,
            .heads = node.columns(query) / head_dim,
            .kv_heads = node.columns(key) / head_dim,
            .head_dim = head_dim,
            .window = window,
            .segments = most_segments_per_call(options.rows, options.sequence_length, options.examples_per_row),
            .drops = mask.probability > 0 && node.phase != Phase::evaluate};
  }

  [[nodiscard]] bool has_whole_heads(const NodeView& node) const {
    return node.all_have(node.columns(key), value) && node.columns(key) % head_dim == 0 &&
           node.columns(query) % node.columns(key) == 0;
  }

  /// The backward pass has five products, against the forward's two.
  [[nodiscard]] Cost cost_of(const SizedNode& node, bool backward) const {
    const auto length = static_cast<double>(node.options.sequence_length);
    const double seen = window > 0 ? std::min(length, static_cast<double>(window)) : length;
    const double keys_per_query = seen - (seen * (seen - 1) / (2 * length));
    const std::optional<GpuTarget>& gpu = node.options.gpu;
    const bool narrow = node.is_16_bit() && !(gpu && choose_route(problem(node), *gpu) == AttentionRoute::blockwise);
    return {(backward ? 10 : 4) * static_cast<double>(node.elements(query)) * keys_per_query,
            gpu ? attention_workspace_bytes(problem(node), *gpu, backward) : 0,
            narrow ? Arithmetic::attention : Arithmetic::fp32_attention};
  }
};

struct AttentionBackward : Attending {
  static constexpr In y{3}, log_sum_exp{4}, y_gradient{5};
  static constexpr Out query_gradient{0}, key_gradient{1}, value_gradient{2};
  static constexpr Traits traits{"attention backward", Reach::sequence, Selective::recomputes, no_addend};

  [[nodiscard]] bool fits(const NodeView& node) const {
    return has_whole_heads(node) &&
           node.all_have(node.columns(log_sum_exp) * head_dim, query, y, y_gradient, query_gradient) &&
           node.all_have(node.columns(key), key_gradient, value_gradient);
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  [[nodiscard]] Cost cost(const SizedNode& node) const { return cost_of(node, true); }
};

/// Each token's share of the gradient of attention's sinks.
struct SinksBackward {
  static constexpr In y{0}, log_sum_exp{1}, y_gradient{2}, sinks{3};
  static constexpr Out terms{0};
  static constexpr Traits traits{"sinks backward", Reach::sequence, Selective::recomputes, no_addend};

  static bool fits(const NodeView& node) {
    return node.all_have(node.columns(y), y_gradient) && node.all_have(node.columns(sinks), log_sum_exp, terms);
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(y); }
};

struct Attention : Attending {
  static constexpr In sinks{
      3};  ///< Optional: for each head, a score that takes its share of the softmax and has no value.
  static constexpr Out y{0}, log_sum_exp{1};
  static constexpr Traits traits{"attention", Reach::sequence, Selective::keeps, no_addend};

  [[nodiscard]] bool fits(const NodeView& node) const {
    return has_whole_heads(node) && node.all_have(node.columns(log_sum_exp) * head_dim, query, y) &&
           node.all_have(node.columns(log_sum_exp), sinks);
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  [[nodiscard]] Cost cost(const SizedNode& node) const { return cost_of(node, false); }

  [[nodiscard]] Saved saved(const SizedNode& node) const {
    constexpr std::int64_t fp32_bytes = size_of(DType::f32);
    const std::int64_t elements = node.elements(query);
    const std::int64_t scores = node.options.tokens() * node.options.sequence_length;
    if (mask.probability > 0 || node.has(sinks)) {
      return {{}, (3 * elements * fp32_bytes) + (scores * node.columns(log_sum_exp) * ((2 * fp32_bytes) + 1))};
    }
    const bool widened = node.is_16_bit() && !node.options.gpu;
    return {{}, ((widened ? 4 : 3) * elements + scores) * (widened ? fp32_bytes : size_of(node.options.dtype))};
  }

  void spread(Spreading& node) const {
    node.require({"query heads", node.columns(log_sum_exp)});
    node.require({"key heads", node.columns(key) / head_dim, Divisibility::Rule::multiple_or_divisor_of_all});
    for (const In operand : {query, key, value}) node.take(operand, {.kind = Spread::heads, .head = head_dim});
    for (const Out result : {y, log_sum_exp}) node.give(result, {Spread::heads});
    node.cut(sinks, 0, {Spread::heads});
  }

  void differentiate(const Backward& backward) const {
    if (backward.if_needed(sinks)) {
      const ValueId terms = backward.temporary(backward.shape(backward[log_sum_exp]));
      backward.emit({SinksBackward{},
                     {{SinksBackward::y, backward[y]},
                      {SinksBackward::log_sum_exp, backward[log_sum_exp]},
                      {SinksBackward::y_gradient, backward.gradient(y)},
                      {SinksBackward::sinks, backward[sinks]},
                      {SinksBackward::terms, terms}}});
      backward.emit({ColumnSum{}, {{ColumnSum::x, terms}, {ColumnSum::sum, backward[sinks]}}});
    }
    using Back = AttentionBackward;
    backward.emit({Back{*this},
                   {{query, backward[query]},
                    {key, backward[key]},
                    {value, backward[value]},
                    {Back::y, backward[y]},
                    {Back::log_sum_exp, backward[log_sum_exp]},
                    {Back::y_gradient, backward.gradient(y)},
                    {Back::query_gradient, backward[query]},
                    {Back::key_gradient, backward[key]},
                    {Back::value_gradient, backward[value]}}});
  }
};

}  // namespace op

struct AttentionOptions {
  std::int64_t head_dim = 0;
  std::int64_t window = 0;  ///< 0 is no limit.
  float scale = 1;
  float dropout = 0;
  ValueId sinks;
};

/// With fewer key heads than query heads it is grouped-query attention.
inline Value attention(Value query, Value key, Value value, const AttentionOptions& options) {
  using op::Attention;
  Builder& builder = *query.builder;
  const Attention attend{{options.head_dim, options.window, options.scale, builder.new_mask(options.dropout)}};
  const ValueId sums = builder.statistic(query.columns / options.head_dim).id;
  return builder.add({attend,
                      {{Attention::query, query.id},
                       {Attention::key, key.id},
                       {Attention::value, value.id},
                       {Attention::sinks, options.sinks},
                       {Attention::log_sum_exp, sums}}},
                     query.columns);
}

}  // namespace zt
