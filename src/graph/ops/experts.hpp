#pragma once

// Each token passes through the gated MLPs of the experts that it chose, and gets their weighted sum.
//
// A rank gathers the tokens of its expert group, runs its own experts on them, and the group sums the results. How many
// of the tokens' choices fall to a rank depends on the routing. It has room for twice its even share, and works through
// any more in further passes, so no token is dropped and memory is fixed.

#include <algorithm>
#include <array>

#include "graph/ops/add.hpp"
#include "graph/ops/product.hpp"
#include "support/router.hpp"

namespace zt {
namespace op {

struct ExpertLayers {
  /// The weights of all experts, [experts, out, in] or transposed; and LoRA's, [experts, rank, in] and [experts, rank,
  /// out].
  struct Layer {
    In weight, narrowing, widening;
  };
  static constexpr In x{0}, routing{1}, bias{8};  ///< The bias is the first layer's, and optional.
  static constexpr Layer first{In{2}, In{3}, In{4}}, second{In{5}, In{6}, In{7}};
  static constexpr std::array weights{
      first.weight, first.narrowing, first.widening, second.weight, second.narrowing, second.widening, bias};

  ExpertGate gate;
  std::int64_t experts = 0;  ///< Those that a rank has.
  int chosen = 1;
  bool transposed = false;
  float lora_scale = 1;

  [[nodiscard]] int most_per_token() const { return static_cast<int>(std::min<std::int64_t>(chosen, experts)); }
  /// Between the two layers, given the second's weight.
  [[nodiscard]] std::int64_t width_of(const ValueInfo& weight) const {
    return transposed ? weight.rows / experts : weight.columns;
  }
  [[nodiscard]] std::int64_t width(const NodeView& node) const {
    return width_of(node.values[node.node[second.weight]]);
  }

  [[nodiscard]] bool has_whole_experts(const NodeView& node) const {
    const std::int64_t elements = experts * width(node) * node.columns(x);
    return node.rows(first.weight) * node.columns(first.weight) == 2 * elements &&
           node.rows(second.weight) * node.columns(second.weight) == elements && node.columns(routing) % experts == 0 &&
           node.shares(routing) == node.shares(x) && node.all_have(2 * width(node), first.widening, bias) &&
           node.all_have(width(node), second.narrowing) &&
           node.all_have(node.columns(x), first.narrowing, second.widening);
  }

  /// Of one product with a matrix of width x hidden size for each expert, under even routing.
  [[nodiscard]] double product_flops(const SizedNode& node) const {
    return 2.0 * static_cast<double>(node.elements(x) * width(node) * chosen) * static_cast<double>(experts) /
           static_cast<double>(node.columns(routing));
  }

  /// The columns of the room in which a pass has its rows: those of tokens and of the gate's results, twice for a
  /// backward pass; that many sets of the first layer's results; LoRA's; and a column of ones.
  [[nodiscard]] std::int64_t room_columns(const auto& shape_of, bool backward, int hidden_sets) const {
    const auto padded = [](std::int64_t columns) { return round_up(columns, 8); };
    const std::int64_t inner = width_of(shape_of(second.weight));
    const std::int64_t rank = std::max(shape_of(first.narrowing).rows, shape_of(second.narrowing).rows) / experts;
    return ((backward ? 2 : 1) * (padded(shape_of(x).columns) + padded(inner))) + (hidden_sets * padded(2 * inner)) +
           padded(rank) + padded(1);
  }
};

/// An output that has the number of an input is that input's gradient, and may be left out.
struct ExpertsBackward : ExpertLayers {
  static constexpr In y_gradient{9}, hidden{10};
  static constexpr Out bounds{9}, order{10}, room{11};
  static constexpr Traits traits{"experts backward", Reach::place, Selective::recomputes, no_addend};

  static constexpr Out gradient_of(In input) { return static_cast<Out>(input); }

  [[nodiscard]] bool fits(const NodeView& node) const {
    return has_whole_experts(node) && node.all_have(node.columns(x), y_gradient, gradient_of(x)) &&
           node.all_have(2 * width(node), hidden);
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  [[nodiscard]] Cost cost(const SizedNode& node) const {
    const auto twice_if = [](bool holds) { return holds ? 2 : 0; };
    return {product_flops(node) *
                (1 + twice_if(!node.has(hidden)) + twice_if(node.has(gradient_of(x))) +
                 twice_if(node.has(gradient_of(first.weight))) + (node.has(gradient_of(second.weight)) ? 1 : 0)),
            0, Arithmetic::experts};
  }
};

/// All outputs but y are for a compiled node. `hidden` is what the first layer gives, if one pass always holds all of
/// it.
struct Experts : ExpertLayers {
  static constexpr Out y{0}, bounds{1}, order{2}, room{3}, hidden{4};
  static constexpr Traits traits{"experts", Reach::place, Selective::keeps, no_addend};

  [[nodiscard]] bool fits(const NodeView& node) const {
    return has_whole_experts(node) && node.all_have(node.columns(x), y) && node.all_have(2 * width(node), hidden);
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  [[nodiscard]] Cost cost(const SizedNode& node) const { return {3 * product_flops(node), 0, Arithmetic::experts}; }
  [[nodiscard]] Saved saved(const SizedNode& node) const {
    return {.other_bytes = node.options.tokens() * chosen * ((2 * node.columns(x)) + (4 * width(node))) *
                           size_of(node.options.dtype)};
  }

  void spread(Spreading& node) const {
    const RowRanks ranks = node.ranks();
    const std::int64_t inner = width_of(node.own(node.node[second.weight]));
    node.require({"experts", experts, Divisibility::Rule::multiple_of_expert});
    node.require({"columns within an expert", inner, Divisibility::Rule::multiple_of_tensor});
    const Axes group{Axis::expert, Axis::tensor};
    for (const In input : {x, routing}) node.take(input, {.kind = Spread::gathered, .group = group});
    node.give(y, {.kind = Spread::partial, .group = group});
    const Spread outputs{Spread::columns, gate.limit == 0 ? std::vector{inner, inner} : std::vector{2 * inner}};
    node.cut(first.weight, transposed ? 2 : 1, outputs);
    node.cut(first.widening, 2, outputs);
    node.cut(bias, 1, outputs);
    node.cut(second.weight, transposed ? 1 : 2, {Spread::columns});
    node.cut(second.narrowing, 2, {Spread::columns});
    for (const In weight : weights) node.cut_by_expert(weight);
    Experts own = *this;
    own.experts /= ranks.expert;
    own.add_room(node);
    node.node.op = own;
  }

  void differentiate(const Backward& backward) const {
    using Back = ExpertsBackward;
    Node node(Back{*this}, {{Back::y_gradient, backward.gradient(y)}, {Back::hidden, backward[hidden]}});
    for (std::size_t slot = 0; slot < backward.node.inputs.size(); ++slot) {
      const auto input = static_cast<In>(slot);
      node.bind({input, backward[input]});
      node.bind({Back::gradient_of(input), backward.if_needed(input)});
    }
    ValueInfo larger = backward.shape(backward[room]);
    larger.columns =
        room_columns([&](In input) { return backward[input] ? backward.shape(backward[input]) : ValueInfo{}; }, true,
                     backward[hidden] ? 1 : 2);
    node.bind({Back::bounds, backward.temporary(backward.shape(backward[bounds]))});
    node.bind({Back::order, backward.temporary(backward.shape(backward[order]))});
    node.bind({Back::room, backward.temporary(larger)});
    backward.emit(std::move(node));
  }

  void add_room(Spreading& node) const {
    using Kind = ValueInfo::Kind;
    const auto shape_of = [&](In input) { return node.node[input] ? node.own(node.node[input]) : ValueInfo{}; };
    const RowRanks ranks = node.ranks();
    const int shares = shape_of(x).shares;
    const int rows = std::min(shares * most_per_token(), 2 * chosen * ranks.tensor);
    const bool keeps = ranks.expert == 1 && node.options().recomputation != Recomputation::full;
    node.node.bind({bounds, node.temporary(Kind::row, experts + 1, 1)});
    node.node.bind({order, node.temporary(Kind::statistic, std::int64_t{3} * most_per_token(), shares)});
    node.node.bind({room, node.temporary(Kind::activation, room_columns(shape_of, false, keeps ? 0 : 1), rows)});
    if (keeps) node.node.bind({hidden, node.temporary(Kind::activation, 2 * width_of(shape_of(second.weight)), rows)});
  }
};

}  // namespace op

struct ExpertOptions {
  std::int64_t width = 0;
  int chosen = 1;
  ExpertGate gate;
  bool transposed = false;
  bool bias = false;
};

/// With the names that Transformers 5 gives the weights.
inline Value experts(const Scope& module, Value x, Value routing, const ExpertOptions& options) {
  using op::Experts, op::Product;
  Builder& builder = *x.builder;
  const std::int64_t count = routing.columns;
  const auto weight = [&](const char* name, std::int64_t out, std::int64_t in) {
    return builder.weight((module / name).path,
                          options.transposed ? std::vector{count, in, out} : std::vector{count, out, in},
                          {Initializer::Kind::normal, builder.deviation()});
  };
  const auto bias = [&](const char* name, std::int64_t out) {
    return options.bias ? builder.weight((module / name).path, {count, out}, {}) : ValueId();
  };
  const Value y = builder.add({Experts{{options.gate, count, options.chosen, options.transposed}},
                               {{Experts::x, x.id},
                                {Experts::routing, routing.id},
                                {Experts::first.weight, weight("gate_up_proj", 2 * options.width, x.columns)},
                                {Experts::second.weight, weight("down_proj", x.columns, options.width)},
                                {Experts::bias, bias("gate_up_proj_bias", 2 * options.width)}}},
                              x.columns);
  if (!options.bias) return y;
  // The weighted sum of the second layers' biases is a product with the routing.
  return y +
         builder.add({Product{}, {{Product::a, narrowed(routing).id}, {Product::b, bias("down_proj_bias", x.columns)}}},
                     x.columns);
}

}  // namespace zt
