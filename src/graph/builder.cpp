#include "graph/builder.hpp"

#include <stdexcept>
#include <utility>

#include "graph/rules.hpp"
#include "support/error.hpp"

namespace zt {

Scope operator/(const Scope& scope, std::string_view name) {
  return {scope.builder, scope.path + "." + std::string(name)};
}

Scope operator/(const Scope& scope, std::int64_t index) { return scope / std::to_string(index); }

Value Builder::begin_unit(std::string name) {
  const EdgeId hidden = model_.units.empty() ? EdgeId() : graph().ports[1].edge;
  model_.units.add({.name = std::move(name)});
  if (!hidden) return {this};
  const Value input = activation(edge_columns_[hidden]);
  graph().ports[0] = {hidden, input.id};
  return input;
}

Port Builder::new_edge(Value value) { return {edge_columns_.add(value.columns), value.id, /*outgoing=*/true}; }

void Builder::end_unit(Value output) { graph().ports[1] = new_edge(output); }

EdgeId Builder::send(Value value) { return graph().ports.emplace_back(new_edge(value)).edge; }

Value Builder::receive(EdgeId edge) {
  const Value value = activation(edge_columns_[edge]);
  graph().ports.push_back({edge, value.id});
  return value;
}

ValueId Builder::weight(const std::string& name, std::vector<std::int64_t> shape, const Initializer& initializer) {
  ParamId& id = by_name_[name];
  if (!id) {
    std::int64_t elements = 1;
    for (const std::int64_t size : shape) elements *= size;
    const NamedTensor tensor{.name = name, .shape = shape, .initializer = initializer, .elements = {0, elements}};
    id = model_.parameters.add({.parts = {tensor}, .shape = shape});
  }
  expect(model_.parameters[id].shape == shape, "tied weights have one shape");
  return graph().values.add(
      {ValueInfo::Kind::weight, shape.back(), id, model_.parameters[id].elements() / shape.back()});
}

ValueId Builder::flat_weight(const std::string& name, std::vector<std::int64_t> shape, const Initializer& initializer) {
  const ValueId id = weight(name, std::move(shape), initializer);
  ValueInfo& value = graph().values[id];
  value.columns *= std::exchange(value.rows, 1);
  return id;
}

ValueId Builder::buffer(const std::string& name, std::vector<std::int64_t> shape, const Initializer& initializer) {
  const ValueId id = weight(name, std::move(shape), initializer);
  Parameter& parameter = model_.parameters[graph().values[id].parameter];
  parameter.trainable = false;
  parameter.is_buffer = true;
  return id;
}

Value Builder::activation(std::int64_t columns) { return {this, graph().values.add({.columns = columns}), columns}; }

Value Builder::statistic(std::int64_t columns) {
  return {this, graph().values.add({ValueInfo::Kind::statistic, columns}), columns};
}

void Builder::add(Node node) {
  const NodeView view{node, graph().values};
  if (!view.fits()) throw std::logic_error(fmt::format("{} has operands that do not fit together", view.describe()));
  graph().nodes.push_back(std::move(node));
}

Value Builder::add(Node node, std::int64_t columns) {
  const Value output = activation(columns);
  node.bind({Out{0}, output.id});
  add(std::move(node));
  return output;
}

}  // namespace zt
