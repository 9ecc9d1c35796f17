#include "graph/lora.hpp"

#include <cmath>
#include <utility>

#include "graph/passes.hpp"

namespace zt {
namespace {

using op::Product;

std::string module_of(const Parameter& weight) {
  const std::string& name = weight.parts.front().name;
  return name.substr(0, name.rfind('.'));
}

ValueId add_factor(Model& model, Graph& graph, std::string name, std::int64_t rows, std::int64_t columns,
                   const Initializer& start) {
  const NamedTensor tensor{std::move(name), {rows, columns}, start, true, {0, rows * columns}};
  const ParamId id = model.parameters.add({.parts = {tensor}, .shape = tensor.shape});
  return graph.values.add({ValueInfo::Kind::weight, columns, id, rows});
}

/// Appends `layer` with its adapter to the graph.
void append_adapted(Model& model, Graph& graph, Node layer, const std::string& module, std::int64_t rank, float scale) {
  const ValueId x = layer[Product::a];
  const ValueId result = layer.result();
  const std::int64_t in = graph.values[x].columns;
  const std::int64_t out = graph.values[result].columns;
  // What Kaiming's uniform start comes to with the slope that PEFT gives it.
  const Initializer start{Initializer::Kind::uniform, 1 / std::sqrt(static_cast<float>(in))};
  const ValueId a = add_factor(model, graph, module + ".lora_A.weight", rank, in, start);
  const ValueId b = add_factor(model, graph, module + ".lora_B.weight", out, rank, {});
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
      if (!node.op.as<Product>()) continue;
      const ParamId weight = unit.graph.values[node[Product::b]].parameter;
      if (uses[weight] == 1) modules.push_back(module_of(model.parameters[weight]));
    }
  }
  return modules;
}

void add_adapters(Model& model, const std::set<std::string>& modules, std::int64_t rank, float scale) {
  for (Parameter& parameter : model.parameters) parameter.trainable = false;
  for (Unit& unit : model.units) {
    Graph& graph = unit.graph;
    for (Node& node : std::exchange(graph.nodes, {})) {
      const auto* product = node.op.as<Product>();
      const std::string module =
          product != nullptr ? module_of(model.parameters[graph.values[node[Product::b]].parameter]) : "";
      if (product != nullptr && modules.contains(module)) {
        append_adapted(model, graph, std::move(node), module, rank, scale);
      } else {
        graph.nodes.push_back(std::move(node));
      }
    }
  }
}

}  // namespace zt
