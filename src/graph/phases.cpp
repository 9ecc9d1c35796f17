// The passes that decide in which phase a value is computed.

#include <set>
#include <utility>

#include "graph/passes.hpp"

namespace zt {
namespace {

std::set<ValueId> selectively_kept(const std::vector<Node>& forward) {
  std::set<ValueId> kept;
  for (const Node& node : forward) {
    const Selective rule = traits_of(node).selective;
    if (rule == Selective::keeps || (rule == Selective::follows_input && kept.contains(node.inputs.front()))) {
      kept.insert(node.outputs.begin(), node.outputs.end());
    }
  }
  return kept;
}

struct Recomputer {
  UnitDraft& draft;
  std::map<ValueId, const Node*> dropped;  ///< The forward values that are not kept, with their producers.
  std::map<ValueId, ValueId> twins;

  /// A value with the same content that the backward phase may read.
  ValueId revive(ValueId value) {
    if (!dropped.contains(value)) return value;
    if (!twins.contains(value)) {
      const Node& producer = *dropped[value];
      for (const ValueId input : producer.inputs) revive(input);
      draft.append_twin(Phase::backward, producer, twins);
    }
    return twins[value];
  }
};

}  // namespace

void add_evaluation(const Graph& graph, UnitDraft& draft) {
  std::map<ValueId, ValueId> twins;
  for (Node node : graph.nodes) {
    if (node.op.as<op::Dropout>()) {
      const ValueId input = node[op::Dropout::x];
      twins[node.result()] = twins.contains(input) ? twins[input] : input;
      continue;
    }
    draft.append_twin(Phase::evaluate, std::move(node), twins);
  }
  for (std::size_t index = 0; index < graph.ports.size(); ++index) {
    const auto& [edge, value, outgoing, has_gradient] = graph.ports[index];
    if (outgoing)
      draft.hand_over(Phase::evaluate, twins.contains(value) ? twins[value] : value, region_of_port(index, false));
  }
}

void recompute(UnitDraft& draft, Recomputation mode) {
  if (mode == Recomputation::none) return;
  const std::vector<Node>& forward = draft.nodes[Phase::forward];
  const std::set<ValueId> kept = mode == Recomputation::selective ? selectively_kept(forward) : std::set<ValueId>();
  Recomputer recomputer{draft};
  for (const Node& node : forward) {
    for (const ValueId output : node.outputs) {
      if (output && !kept.contains(output)) recomputer.dropped[output] = &node;
    }
  }
  for (Node& node : std::exchange(draft.nodes[Phase::backward], {})) {
    for (ValueId& input : node.inputs) input = recomputer.revive(input);
    draft.nodes[Phase::backward].push_back(std::move(node));
  }
}

void split_backward(UnitDraft& draft) {
  const auto is_gradient = [&](ValueId value) {
    return value && draft.values[value].kind == ValueInfo::Kind::gradient;
  };
  std::vector<Node>& later = draft.nodes[Phase::backward_weights];
  for (Node& node : std::exchange(draft.nodes[Phase::backward], {})) {
    if (node.outputs.size() == 1 && is_gradient(node.result()) && draft.values[node.result()].rows > 1) {
      later.push_back(std::move(node));
      continue;
    }
    // A norm's or a bias's gradient is one row, and so far smaller than what it is computed from.
    for (ValueId& output : node.outputs) {
      if (!is_gradient(output)) continue;
      const ValueId row = draft.values.add({ValueInfo::Kind::row, draft.values[output].columns});
      later.push_back(op::Copy::of(row, output));
      output = row;
    }
    draft.nodes[Phase::backward].push_back(std::move(node));
  }
}

}  // namespace zt
