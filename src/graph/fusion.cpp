#include <algorithm>
#include <utility>

#include "graph/passes.hpp"

namespace zt {
namespace {

using op::Activate, op::Add, op::Multiply, op::Norm, op::Product;

void count_readers(const std::vector<Node>& nodes, Table<ValueId, int>& readers) {
  for (const Node& node : nodes) {
    for (const ValueId input : node.inputs) {
      if (input) ++readers[input];
    }
  }
}

/// The index of the node whose first output is `value`, or -1.
std::ptrdiff_t find_producer(const std::vector<Node>& nodes, ValueId value) {
  const auto found = std::ranges::find_if(nodes, [&](const Node& node) { return node.result() == value; });
  return found == nodes.end() ? -1 : found - nodes.begin();
}

/// Stacks the linear layers of one unit.
struct Stacker {
  Parameters& parameters;
  const Table<ParamId, int>& uses;
  Graph& graph;

  [[nodiscard]] ParamId parameter_in(const Node& node, In slot) const {
    return node[slot] ? graph.values[node[slot]].parameter : ParamId();
  }

  [[nodiscard]] bool alike(ParamId a, ParamId b) const {
    if (!a || !b) return !a && !b;
    return uses[a] == 1 && uses[b] == 1 && parameters[a].trainable == parameters[b].trainable &&
           parameters[a].parts.front().adapter == parameters[b].parts.front().adapter;
  }

  [[nodiscard]] bool is_activation(const Node& node) const {
    return graph.values[node.result()].kind == ValueInfo::Kind::activation;
  }

  /// Only [out, in] weights stay contiguous when they are stacked.
  [[nodiscard]] bool can_stack(const Node& first, const Node& other) const {
    const auto* a = first.op.as<Product>();
    const auto* b = other.op.as<Product>();
    return a != nullptr && b != nullptr && a->transpose_b && b->transpose_b && a->scale == b->scale &&
           first[Product::a] == other[Product::a] && is_activation(first) && is_activation(other) &&
           alike(parameter_in(first, Product::b), parameter_in(other, Product::b)) &&
           alike(parameter_in(first, Product::bias), parameter_in(other, Product::bias));
  }

  /// Leaves the other node's parameter without parts.
  void absorb(const Node& first, const Node& other, In slot) const {
    if (!first[slot]) return;
    Parameter& whole = parameters[parameter_in(first, slot)];
    Parameter& part = parameters[parameter_in(other, slot)];
    NamedTensor tensor = std::move(part.parts.front());
    part.parts.clear();
    tensor.elements = tensor.elements.shifted(whole.elements());
    whole.parts.push_back(std::move(tensor));
    whole.shape.front() += part.shape.front();
    ValueInfo& value = graph.values[first[slot]];
    value.columns = whole.shape.back();
    value.rows = whole.elements() / value.columns;
  }

  void run() const {
    std::vector<Node>& nodes = graph.nodes;
    for (std::ptrdiff_t first = 0; first < std::ssize(nodes); ++first) {
      Node split = op::Split::of({}, nodes[first].outputs);
      for (std::ptrdiff_t other = first + 1; other < std::ssize(nodes); ++other) {
        if (!can_stack(nodes[first], nodes[other])) continue;
        absorb(nodes[first], nodes[other], Product::b);
        absorb(nodes[first], nodes[other], Product::bias);
        split.outputs.push_back(nodes[other].result());
        nodes.erase(nodes.begin() + other--);
      }
      if (split.outputs == nodes[first].outputs) continue;
      const std::int64_t columns = parameters[parameter_in(nodes[first], Product::b)].shape.front();
      split.inputs = nodes[first].outputs = {
          graph.values.add({.columns = columns, .shares = graph.values[split.result()].shares})};
      nodes.insert(nodes.begin() + ++first, std::move(split));
    }
  }
};

void drop_absorbed_parameters(Model& model) {
  Table<ParamId, ParamId> renumbered;
  for (Parameter& parameter : std::exchange(model.parameters, {})) {
    renumbered.add(parameter.parts.empty() ? ParamId() : model.parameters.add(std::move(parameter)));
  }
  for (Unit& unit : model.units) {
    for (ValueInfo& value : unit.graph.values) {
      if (value.parameter) value.parameter = renumbered[value.parameter];
    }
  }
}

/// Folds the sum at `index` into the first node that reads it, if that normalises whole rows.
bool fold_into_norm(const UnitDraft& draft, std::vector<Node>& nodes, std::ptrdiff_t index) {
  const Node& sum = nodes[index];
  const ValueId result = sum.result();
  const auto norm = std::find_if(nodes.begin() + index + 1, nodes.end(),
                                 [&](const Node& node) { return std::ranges::count(node.inputs, result) > 0; });
  if (norm == nodes.end() || !norm->op.as<Norm>() || (*norm)[Norm::sum]) return false;
  if (norm->op.as<Norm>()->width != draft.values[result].columns) return false;
  norm->bind({Norm::x, sum[Add::a]});
  norm->bind({Norm::residual, sum[Add::b]});
  norm->bind({Norm::sum, result});
  nodes.erase(nodes.begin() + index);
  return true;
}

/// Replaces the sum at `index` by the later of its terms' producers, if that can add the other term.
bool fold_into_producer(const Table<ValueId, int>& readers, std::vector<Node>& nodes, std::ptrdiff_t index) {
  Node& sum = nodes[index];
  ValueId earlier = sum[Add::a];
  ValueId later = sum[Add::b];
  if (find_producer(nodes, earlier) > find_producer(nodes, later)) std::swap(earlier, later);
  const std::ptrdiff_t producer = find_producer(nodes, later);
  if (producer < 0 || readers[later] != 1) return false;
  Node fused = nodes[producer];
  const std::optional<In> addend = traits_of(fused).addend;
  if (!addend || fused[*addend]) return false;
  fused.bind({*addend, earlier});
  fused.outputs.front() = sum.result();
  sum = std::move(fused);
  nodes.erase(nodes.begin() + producer);
  return true;
}

}  // namespace

Table<ParamId, int> count_uses(const Model& model) {
  Table<ParamId, int> uses(model.parameters.size());
  for (const Unit& unit : model.units) {
    // Every use has a value of its own.
    for (const ValueInfo& value : unit.graph.values) {
      if (value.parameter) ++uses[value.parameter];
    }
  }
  return uses;
}

void stack_products(Model& model) {
  const Table<ParamId, int> uses = count_uses(model);
  for (Unit& unit : model.units) Stacker{model.parameters, uses, unit.graph}.run();
  drop_absorbed_parameters(model);
}

void fuse_gates(Graph& graph) {
  std::vector<Node>& nodes = graph.nodes;
  Table<ValueId, int> readers(graph.values.size());
  count_readers(nodes, readers);
  for (std::ptrdiff_t index = 0; index < std::ssize(nodes); ++index) {
    Node& product = nodes[index];
    if (!product.op.as<Multiply>() || readers[product[Multiply::a]] != 1) continue;
    const std::ptrdiff_t gate = find_producer(nodes, product[Multiply::a]);
    if (gate < 0 || !nodes[gate].op.as<Activate>() || nodes[gate][Activate::factor]) continue;
    Node fused = nodes[gate];
    fused.bind({Activate::factor, product[Multiply::b]});
    fused.bind({Activate::y, product.result()});
    product = std::move(fused);
    nodes.erase(nodes.begin() + gate);
    --index;
  }
}

void fold_sums(UnitDraft& draft) {
  Table<ValueId, int> readers(draft.values.size());
  for (const std::vector<Node>& nodes : draft.nodes) count_readers(nodes, readers);
  for (std::vector<Node>& nodes : draft.nodes) {
    for (std::ptrdiff_t index = 0; index < std::ssize(nodes); ++index) {
      if (!nodes[index].op.as<Add>()) continue;
      if (fold_into_norm(draft, nodes, index) || fold_into_producer(readers, nodes, index)) --index;
    }
  }
}

}  // namespace zt
