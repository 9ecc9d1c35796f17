// Reverse-mode differentiation, by each op's own rule.

#include <algorithm>

#include "graph/passes.hpp"
#include "support/error.hpp"

namespace zt {

class Backward::Pass {
 public:
  Pass(const Graph& graph, const Parameters& parameters, bool input_gradient, UnitDraft& draft)
      : draft_(draft), needed_(graph.values.size()), gradients_(graph.values.size()) {
    for (const ValueId value : graph.values.ids()) {
      const ParamId parameter = graph.values[value].parameter;
      needed_[value] = (parameter && parameters[parameter].trainable) || (input_gradient && value == graph.input);
    }
    for (const Node& node : graph.nodes) {
      for (const ValueId output : node.outputs) needed_[output] = depends_on_trainable(node);
    }
  }

  void run(const Graph& graph) {
    if (needs(graph.output)) {
      gradients_[graph.output] = draft_.add_like(graph.output);
      draft_.boundary[gradients_[graph.output]] = Region::output_gradient;
    }
    for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
      if (!depends_on_trainable(*node)) continue;
      visit_model_op<void>(node->op, [&](const auto& op) { op.differentiate(Backward(*this, *node)); });
    }
    if (needs(graph.input)) draft_.hand_over(Phase::backward, gradient_of(graph.input), Region::input_gradient);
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

ValueId Backward::if_needed(In name) const { return pass_.needs(node[name]) ? node[name] : ValueId(); }

void Backward::pass_on(ValueId term, In name) const { pass_.contribute(node[name], term); }

void Backward::emit(Node backward) const {
  UnitDraft& draft = pass_.draft_;
  const std::vector<ValueId> targets = backward.outputs;
  for (ValueId& output : backward.outputs) {
    if (!output) continue;
    output = draft.add_like(output);
    if (draft.values[output].parameter) draft.values[output].kind = ValueInfo::Kind::gradient;
  }
  draft.nodes[Phase::backward].push_back(backward);
  for (std::size_t slot = 0; slot < targets.size(); ++slot) {
    if (targets[slot] && !draft.values[targets[slot]].parameter)
      pass_.contribute(targets[slot], backward.outputs[slot]);
  }
}

void Backward::drop_forward() const {
  std::erase_if(pass_.draft_.nodes[Phase::backward],
                [&](const Node& other) { return other.inputs == node.inputs && other.outputs == node.outputs; });
}

void differentiate(const Graph& graph, const Parameters& parameters, bool input_gradient, UnitDraft& draft) {
  Backward::Pass(graph, parameters, input_gradient, draft).run(graph);
}

}  // namespace zt
