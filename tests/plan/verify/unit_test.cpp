// Damages compiled units as a faulty pass would. The profile stays sound, so no rule of the plan can see it.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <functional>

#include "graph/ops/all.hpp"
#include "plan/verify/verify.hpp"
#include "tests/plan/random_job.hpp"

using namespace zt;
using Catch::Matchers::ContainsSubstring;

namespace {

/// Damages a unit at one of a phase's nodes, or returns false if it does not apply there.
using Mutation = std::function<bool(CompiledUnit& unit, std::vector<Node>& nodes, std::size_t index)>;

/// Applies the mutation wherever it applies in one phase of the last block of many random jobs.
void expect_caught(Rule rule, const std::string& words, Phase phase, const Mutation& mutate,
                   synthetic::Over axes = synthetic::Over::data_and_pipeline) {
  int tried = 0;
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    CompiledModel model = synthetic::random_job(seed, axes).compiled;
    if (model.units.empty()) continue;
    REQUIRE_FALSE(find_unit_violation(model));
    CompiledUnit& unit = *(model.units.end() - 2);
    const CompiledUnit sound = unit;
    for (std::size_t index = 0; index < sound.nodes[phase].size(); ++index) {
      if (!mutate(unit, unit.nodes[phase], index)) continue;
      INFO("seed " << seed << ", node " << index);
      const Violation violation = find_unit_violation(model).value_or(Violation{});
      REQUIRE_THAT(violation.message, ContainsSubstring(words));
      REQUIRE(violation.rule == rule);
      ++tried;
      unit = sound;
    }
  }
  CHECK(tried >= 15);
}

bool is_read(const std::vector<Node>& nodes, ValueId value) {
  return std::ranges::any_of(nodes, [&](const Node& node) { return std::ranges::count(node.inputs, value) > 0; });
}

/// The parameter's gradient that a node writes, if it writes one.
ValueId gradient_of(const CompiledUnit& unit, const Node& node) {
  return node.result() && unit.values[node.result()].parameter ? node.result() : ValueId();
}

}  // namespace

TEST_CASE("a dropped node is caught") {
  expect_caught(Rule::nodes, "no node has computed", Phase::forward, [](CompiledUnit&, auto& nodes, std::size_t index) {
    if (!is_read(nodes, nodes[index].result())) return false;
    nodes.erase(nodes.begin() + index);
    return true;
  });
}

TEST_CASE("a transfer that the profile does not have is caught") {
  expect_caught(
      Rule::nodes, "transfers are not those of its profile", Phase::forward,
      [](CompiledUnit&, std::vector<Node>& nodes, std::size_t index) {
        const auto* swap = nodes[index].op.as<op::AllToAll>();
        if (swap != nullptr) nodes[index].op = op::AllToAll{{{Axis::shard}, swap->ranks}};
        return swap != nullptr;
      },
      synthetic::Over::all_axes);
}

TEST_CASE("a node that runs before its operand is made is caught") {
  expect_caught(Rule::nodes, "no node has computed", Phase::backward,
                [](CompiledUnit&, auto& nodes, std::size_t index) {
                  if (index == 0 || !nodes[index - 1].result() || !is_read({nodes[index]}, nodes[index - 1].result()))
                    return false;
                  std::swap(nodes[index - 1], nodes[index]);
                  return true;
                });
}

TEST_CASE("a weight's gradient that is left out, or adds to garbage, is caught") {
  expect_caught(Rule::nodes, "not those of its profile", Phase::backward,
                [](CompiledUnit& unit, auto& nodes, std::size_t index) {
                  if (!gradient_of(unit, nodes[index]) || nodes[index].outputs.size() > 1) return false;
                  nodes.erase(nodes.begin() + index);
                  return true;
                });
  expect_caught(Rule::nodes, "should add to", Phase::backward, [](CompiledUnit& unit, auto& nodes, std::size_t index) {
    const ValueId gradient = gradient_of(unit, nodes[index]);
    if (gradient) unit.places[gradient].adds = !unit.places[gradient].adds;
    return static_cast<bool>(gradient);
  });
}

TEST_CASE("a product with its weight the wrong way round is caught") {
  expect_caught(Rule::nodes, "do not fit", Phase::forward,
                [](CompiledUnit& unit, std::vector<Node>& nodes, std::size_t index) {
                  const auto* product = nodes[index].op.as<op::Product>();
                  if (product == nullptr) return false;
                  const ValueInfo& weight = unit.values[nodes[index][op::Product::b]];
                  if (weight.rows == weight.columns) return false;
                  nodes[index].op = op::Product{.transpose_b = !product->transpose_b};
                  return true;
                });
}

TEST_CASE("a norm that is placed over its input is caught") {
  expect_caught(Rule::placement, "writes over an input", Phase::evaluate,
                [](CompiledUnit& unit, std::vector<Node>& nodes, std::size_t index) {
                  const Node& node = nodes[index];
                  if (node.op.as<op::Norm>() == nullptr || unit.places[node[op::Norm::x]].region != Region::scratch)
                    return false;
                  unit.places[node[op::Norm::y]] = unit.places[node[op::Norm::x]];
                  return true;
                });
}

TEST_CASE("a value that is overwritten before its last read is caught") {
  expect_caught(Rule::placement, "has been overwritten", Phase::evaluate,
                [](CompiledUnit& unit, std::vector<Node>& nodes, std::size_t index) {
                  const Node node = nodes[index];
                  if (node.op.as<op::Attention>() == nullptr) return false;
                  const ValueId query = node[op::Attention::query];
                  const ValueId intruder = unit.values.add(ValueInfo(unit.values[query]));
                  unit.places.add(Place(unit.places[query]));
                  nodes.insert(nodes.begin() + index, op::Copy::of(query, intruder));
                  return true;
                });
}

TEST_CASE("a view that lies apart from its whole, or an output that is not where the next unit looks, is caught") {
  expect_caught(Rule::placement, "lie apart", Phase::forward,
                [](CompiledUnit& unit, std::vector<Node>& nodes, std::size_t index) {
                  if (nodes[index].op.as<op::Split>() == nullptr || nodes[index].outputs.size() == 1) return false;
                  unit.places[nodes[index].outputs.back()] = unit.places[nodes[index].outputs.front()];
                  return true;
                });
  expect_caught(Rule::placement, "does not lie where", Phase::forward,
                [](CompiledUnit& unit, std::vector<Node>& nodes, std::size_t index) {
                  if (!unit.boundary.contains(nodes[index].result())) return false;
                  unit.places[nodes[index].result()].region = Region::scratch;
                  return true;
                });
}
