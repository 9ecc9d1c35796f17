// The passes that decide in which phase a value is computed.

#include <set>
#include <utility>

#include "graph/passes.hpp"

namespace zt {
namespace {

/// The values that later phases compute again, with their producers.
std::map<ValueId, Node> find_dropped(const std::vector<Node>& nodes, Recomputation mode) {
  std::map<ValueId, Node> dropped;
  std::set<ValueId> kept;
  for (const Node& node : nodes) {
    const Selective rule = traits_of(node).selective;
    const bool selected =
        rule == Selective::keeps || (rule == Selective::follows_input && kept.contains(node.inputs.front()));
    const bool keeps =
        mode == Recomputation::none ? rule != Selective::never_kept : mode == Recomputation::selective && selected;
    for (const ValueId output : node.outputs) {
      if (output && !keeps) dropped.emplace(output, node);
      if (keeps) kept.insert(output);
    }
  }
  return dropped;
}

/// Has a phase compute the dropped values that it reads, each just before its first use.
struct Recomputer {
  UnitDraft& draft;
  Phase phase;
  std::map<ValueId, Node> dropped;
  std::map<ValueId, ValueId> twins;

  void run() {
    for (Node& node : std::exchange(draft.nodes[phase], {})) {
      for (ValueId& input : node.inputs) input = revive(input);
      draft.nodes[phase].push_back(std::move(node));
    }
  }

  ValueId revive(ValueId value) {
    if (!dropped.contains(value)) return value;
    if (!twins.contains(value)) {
      const Node& producer = dropped.at(value);
      for (const ValueId input : producer.inputs) revive(input);
      draft.append_twin(phase, producer, twins);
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
  Recomputer{draft, Phase::backward, find_dropped(draft.nodes[Phase::forward], mode)}.run();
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
      if (!is_gradient(output) || draft.values[output].rows > 1) continue;
      const ValueId row = draft.values.add({ValueInfo::Kind::row, draft.values[output].columns});
      later.push_back(op::Copy::of(row, output));
      output = row;
    }
    draft.nodes[Phase::backward].push_back(std::move(node));
  }
  std::vector<Node>& sooner = draft.nodes[Phase::backward];
  Recomputer{draft, Phase::backward_weights, find_dropped(sooner, Recomputation::none)}.run();
  std::set<ValueId> read;
  for (const Node& node : sooner) read.insert(node.inputs.begin(), node.inputs.end());
  std::erase_if(sooner, [&](const Node& node) {
    return traits_of(node).selective == Selective::never_kept && !read.contains(node.result());
  });
}

}  // namespace zt
