// Reverse-mode differentiation, by each op's own rule.

#include <algorithm>
#include <utility>

#include "graph/passes.hpp"
#include "support/error.hpp"

namespace zt {

Table<ValueId, char> find_needed_gradients(const Graph& graph, const Parameters& parameters) {
  Table<ValueId, char> needed(graph.values.size());
  for (const ValueId value : graph.values.ids()) {
    const ParamId parameter = graph.values[value].parameter;
    needed[value] = parameter && parameters[parameter].trainable;
  }
  for (const Port& port : graph.ports) {
    if (!port.outgoing && port.has_gradient) needed[port.value] = 1;
  }
  for (const Node& node : graph.nodes) {
    const bool any = std::ranges::any_of(node.inputs, [&](ValueId input) { return input && needed[input] != 0; });
    const bool has_rule = node.op.visit([]<class Kind>(const Kind&) { return Differentiable<Kind>; });
    for (const ValueId output : node.outputs) needed[output] = any && has_rule;
  }
  return needed;
}

class Backward::Pass {
 public:
  Pass(const Graph& graph, const Parameters& parameters, UnitDraft& draft)
      : draft_(draft), needed_(find_needed_gradients(graph, parameters)), gradients_(graph.values.size()) {}

  void run(const Graph& graph) {
    for (std::size_t index = 0; index < graph.ports.size(); ++index) {
      const Port& port = graph.ports[index];
      if (!port.outgoing || !port.has_gradient) continue;
      const ValueId arriving = draft_.add_like(port.value);
      draft_.boundary[arriving] = region_of_port(index, true);
      contribute(port.value, arriving);
    }
    for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
      if (!depends_on_trainable(*node)) continue;
      node->op.visit([&]<class Kind>(const Kind& op) {
        if constexpr (Differentiable<Kind>) op.differentiate(Backward(*this, *node));
      });
    }
    for (std::size_t index = 0; index < graph.ports.size(); ++index) {
      const Port& port = graph.ports[index];
      if (!port.outgoing && port.has_gradient)
        draft_.hand_over(Phase::backward, gradient_of(port.value), region_of_port(index, true));
    }
  }

 private:
  friend class Backward;

  [[nodiscard]] bool needs(ValueId value) const { return value && needed_[value] != 0; }
  [[nodiscard]] bool depends_on_trainable(const Node& node) const {
    return std::ranges::any_of(node.inputs, [&](ValueId input) { return needs(input); });
  }

  [[nodiscard]] ValueId gradient_of(ValueId value) const {
    expect(static_cast<bool>(gradients_[value]), "every value that a model computes reaches its loss");
    return gradients_[value];
  }

  /// Records one term of an activation's gradient.
  void contribute(ValueId value, ValueId term) {
    if (!needs(value)) return;
    if (const ValueId earlier = gradients_[value]) {
      const ValueId sum = draft_.add_like(value);
      draft_.nodes[Phase::backward].push_back(op::Add::of(earlier, term, sum));
      term = sum;
    }
    gradients_[value] = term;
  }

  UnitDraft& draft_;
  Table<ValueId, char> needed_;
  Table<ValueId, ValueId> gradients_;
};

ValueId Backward::gradient(Out name) const { return pass_.gradient_of(node[name]); }

ValueId Backward::gradient_if_any(Out name) const { return pass_.gradients_[node[name]]; }

ValueId Backward::if_needed(In name) const { return pass_.needs(node[name]) ? node[name] : ValueId(); }

void Backward::pass_on(ValueId term, In name) const { pass_.contribute(node[name], term); }

ValueId Backward::temporary(const ValueInfo& shape) const { return pass_.draft_.values.add(shape); }

const ValueInfo& Backward::shape(ValueId value) const { return pass_.draft_.values[value]; }

void Backward::emit(Node backward) const {
  UnitDraft& draft = pass_.draft_;
  std::vector<std::pair<ValueId, ValueId>> terms;
  for (ValueId& output : backward.outputs) {
    if (!output || output.value >= std::ssize(pass_.needed_)) continue;
    const ValueId target = std::exchange(output, draft.add_like(output));
    if (draft.values[output].parameter) {
      draft.values[output].kind = ValueInfo::Kind::gradient;
    } else {
      terms.emplace_back(target, output);
    }
  }
  draft.nodes[Phase::backward].push_back(std::move(backward));
  for (const auto& [target, term] : terms) pass_.contribute(target, term);
}

void Backward::drop_forward() const {
  std::erase_if(pass_.draft_.nodes[Phase::backward],
                [&](const Node& other) { return other.inputs == node.inputs && other.outputs == node.outputs; });
}

void differentiate(const Graph& graph, const Parameters& parameters, UnitDraft& draft) {
  Backward::Pass(graph, parameters, draft).run(graph);
}

}  // namespace zt
