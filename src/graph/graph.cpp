#include "graph/graph.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "graph/ops/all.hpp"

namespace zt {
namespace {

ValueId operand_in(const std::vector<ValueId>& operands, auto name) {
  const auto slot = static_cast<std::size_t>(name);
  return slot < operands.size() ? operands[slot] : ValueId();
}

}  // namespace

std::int64_t bytes_of(const ValueInfo& value, std::int64_t tokens, DType dtype) {
  return value.rows_for(tokens) * value.columns * size_of(value.dtype_in(dtype));
}

Node::Node(Op kind, std::initializer_list<Binding> operands) : op(std::move(kind)) {
  for (const Binding& operand : operands) bind(operand);
}

ValueId Node::operator[](In name) const { return operand_in(inputs, name); }
ValueId Node::operator[](Out name) const { return operand_in(outputs, name); }

void Node::bind(const Binding& operand) {
  std::vector<ValueId>& operands = operand.is_output ? outputs : inputs;
  operands.resize(std::max(operands.size(), operand.slot + 1));
  operands[operand.slot] = operand.value;
}

Traits traits_of(const Node& node) {
  return node.op.visit([](const auto& op) { return op.traits; });
}

std::optional<Redistribution> redistribution_of(const Node& node) {
  return node.op.visit([]<class Kind>(const Kind& op) -> std::optional<Redistribution> {
    if constexpr (Kind::traits.reach == Reach::ranks) return Redistribution{op.kind, op.axes};
    return std::nullopt;
  });
}

bool NodeView::fits() const {
  return node.op.visit([&](const auto& op) { return op.fits(*this); });
}

Aliases NodeView::aliases() const {
  Aliases all = node.op.visit([&](const auto& op) { return op.aliases(*this); });
  // A result must not be written over a value that the node also reads as another operand.
  std::erase_if(all, [&](const Alias& alias) {
    return !has(alias.input) || !has(alias.output) ||
           (alias.kind != Alias::view && std::ranges::count(node.inputs, node[alias.input]) > 1);
  });
  return all;
}

std::string NodeView::describe() const {
  const auto widths = [&](const std::vector<ValueId>& operands) {
    std::vector<std::string> all;
    all.reserve(operands.size());
    for (const ValueId id : operands) all.push_back(id ? fmt::to_string(values[id].columns) : "none");
    return all;
  };
  return fmt::format("{} ({}) -> ({})", traits_of(node).name, fmt::join(widths(node.inputs), ", "),
                     fmt::join(widths(node.outputs), ", "));
}

}  // namespace zt
