#include "graph/ops/all.hpp"

namespace zt {

void train_on_pairs(Model& model, float beta) {
  Graph& head = model.units.back().graph;
  Node& last = head.nodes.back();
  const ValueId losses = head.values.add({ValueInfo::Kind::statistic, 1});
  last.op = op::TokenLoss{*last.op.as<op::CrossEntropy>()};
  last.bind({op::TokenLoss::losses, losses});
  head.nodes.push_back({op::Preference{beta}, {{op::Preference::losses, losses}}});
}

}  // namespace zt
