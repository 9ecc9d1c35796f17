#include "graph/lora.hpp"

#include <cmath>
#include <utility>

#include "graph/passes.hpp"

namespace zt {
namespace {

using op::Experts, op::Product;

const std::string& name_of(const Model& model, const Graph& graph, ValueId weight) {
  return model.parameters[graph.values[weight].parameter].parts.front().name;
}

/// Of a linear layer that can have an adapter; empty for any other node. A router has none.
std::string module_of(const Model& model, const Graph& graph, const Node& node) {
  constexpr std::string_view ending = ".weight";
  if (!node.op.as<Product>() || graph.values[node.result()].kind != ValueInfo::Kind::activation) return {};
  const std::string& name = name_of(model, graph, node[Product::b]);
  return name.ends_with(ending) ? name.substr(0, name.size() - ending.size()) : "";
}

ValueId add_factor(Model& model, Graph& graph, std::string name, const std::vector<std::int64_t>& shape,
                   const Initializer& start) {
  NamedTensor tensor{std::move(name), shape, start, true};
  tensor.elements.end = tensor.whole_elements();
  const ParamId id = model.parameters.add({.parts = {tensor}, .shape = shape});
  return graph.values.add({ValueInfo::Kind::weight, shape.back(), id, tensor.elements.end / shape.back()});
}

/// What Kaiming's uniform start comes to with the slope that PEFT gives it.
Initializer start_of_factor(std::int64_t in) {
  return {Initializer::Kind::uniform, 1 / std::sqrt(static_cast<float>(in))};
}

/// Gives each expert factors of its own.
void adapt_experts(Model& model, Graph& graph, Node& node, const std::set<std::string>& modules, std::int64_t rank,
                   float scale) {
  Experts adapted = *node.op.as<Experts>();
  adapted.lora_scale = scale;
  node.op = adapted;
  for (const Experts::Layer& layer : {Experts::first, Experts::second}) {
    const NamedTensor weight = model.parameters[graph.values[node[layer.weight]].parameter].parts.front();
    if (!modules.contains(weight.name)) continue;
    const std::int64_t in = weight.shape[adapted.transposed ? 1 : 2];
    const std::int64_t out = weight.shape[adapted.transposed ? 2 : 1];
    node.bind({layer.narrowing, add_factor(model, graph, weight.name + ".lora_A.weight", {adapted.experts, rank, in},
                                           start_of_factor(in))});
    node.bind(
        {layer.widening, add_factor(model, graph, weight.name + ".lora_B.weight", {adapted.experts, rank, out}, {})});
  }
}

/// Appends `layer` with its adapter to the graph.
void append_adapted(Model& model, Graph& graph, Node layer, const std::string& module, std::int64_t rank, float scale,
                    Mask mask) {
  ValueId x = layer[Product::a];
  const ValueId result = layer.result();
  const std::int64_t in = graph.values[x].columns;
  const std::int64_t out = graph.values[result].columns;
  const ValueId a = add_factor(model, graph, module + ".lora_A.weight", {rank, in}, start_of_factor(in));
  const ValueId b = add_factor(model, graph, module + ".lora_B.weight", {out, rank}, {});
  const ValueId base = graph.values.add({.columns = out});
  const ValueId narrow = graph.values.add({.columns = rank});
  const ValueId update = graph.values.add({.columns = out});
  // The factor on the side that is cut is cut likewise, and the other stays whole.
  const Product& marks = *layer.op.as<Product>();
  Product down{.transpose_b = true};
  Product up{.transpose_b = true, .scale = scale, .sections = marks.sections};
  (marks.cut == CutBy::input ? down : up).cut = marks.cut;
  layer.outputs = {base};
  graph.nodes.push_back(std::move(layer));
  if (mask.probability > 0) {
    const ValueId whole = std::exchange(x, graph.values.add({.columns = in}));
    graph.nodes.push_back({op::Dropout{mask}, {{op::Dropout::x, whole}, {op::Dropout::y, x}}});
  }
  graph.nodes.push_back({down, {{Product::a, x}, {Product::b, a}, {Product::y, narrow}}});
  graph.nodes.push_back({up, {{Product::a, narrow}, {Product::b, b}, {Product::y, update}}});
  graph.nodes.push_back(op::Add::of(base, update, result));
}

}  // namespace

std::vector<std::string> linear_modules(const Model& model) {
  const Table<ParamId, int> uses = count_uses(model);
  std::vector<std::string> modules;
  for (const Unit& unit : model.units) {
    for (const Node& node : unit.graph.nodes) {
      const std::string module = module_of(model, unit.graph, node);
      if (!module.empty() && uses[unit.graph.values[node[Product::b]].parameter] == 1) modules.push_back(module);
      if (!node.op.as<Experts>()) continue;
      for (const In weight : {Experts::first.weight, Experts::second.weight})
        modules.push_back(name_of(model, unit.graph, node[weight]));
    }
  }
  return modules;
}

void add_adapters(Model& model, const std::set<std::string>& modules, std::int64_t rank, float scale, float dropout) {
  // Beyond the sites of any model's own masks.
  std::uint32_t site = 1U << 24U;
  for (Parameter& parameter : model.parameters) parameter.trainable = false;
  for (Unit& unit : model.units) {
    Graph& graph = unit.graph;
    for (Node& node : std::exchange(graph.nodes, {})) {
      if (node.op.as<Experts>()) adapt_experts(model, graph, node, modules, rank, scale);
      if (const std::string module = module_of(model, graph, node); modules.contains(module)) {
        append_adapted(model, graph, std::move(node), module, rank, scale, {dropout, site++});
      } else {
        graph.nodes.push_back(std::move(node));
      }
    }
  }
}

}  // namespace zt
