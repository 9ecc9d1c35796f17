#pragma once

// The compiler's passes, which compile.cpp runs.

#include <array>
#include <cstdint>
#include <map>
#include <vector>

#include "graph/compile.hpp"
#include "graph/ops/all.hpp"

namespace zt {

inline constexpr std::array all_phases{Phase::evaluate, Phase::forward, Phase::backward, Phase::backward_weights};

/// A unit on its way from a Graph to a CompiledUnit.
struct UnitDraft {
  Values values;
  PerPhase<std::vector<Node>> nodes;
  std::map<ValueId, Region> boundary;  ///< The values that come from other units or go to them.

  /// A new value of the same shape.
  ValueId add_like(ValueId value) { return values.add(values[value]); }
  /// Copies a value to another unit's region. Placing makes the copy free wherever it can.
  void hand_over(Phase phase, ValueId value, Region region) {
    const ValueId copy = add_like(value);
    nodes[phase].push_back(op::Copy::of(value, copy));
    boundary[copy] = region;
  }
  /// Appends a node's twin, which reads and writes renamed values.
  void append_twin(Phase phase, Node node, std::map<ValueId, ValueId>& renamed) {
    for (ValueId& input : node.inputs) {
      if (renamed.contains(input)) input = renamed[input];
    }
    for (ValueId& output : node.outputs) {
      if (output) output = renamed[output] = add_like(output);
    }
    nodes[phase].push_back(std::move(node));
  }
};

// fusion.cpp

/// How many nodes read each parameter.
Table<ParamId, int> count_uses(const Model& model);
/// Makes one product of the linear layers that read one value, such as q, k and v, and renumbers the parameters.
void stack_products(Model& model);
/// Makes one node of function(gate) * up.
void fuse_gates(Graph& graph);
/// Moves each sum into the norm that reads it, or into the node that made one of its terms.
void fold_sums(UnitDraft& draft);

// formats.cpp

/// Sets NamedTensor::matrices, and marks the products that are to be in fp8.
void find_matrices(Model& model, bool fp8_products);
/// Decides how each parameter's values lie in memory, once they are cut and stacked.
void choose_encodings(Parameters& parameters, const CompileOptions& options);
/// Gives training's fp8 products their maxima and their room. Evaluation scores the model as it is served, without fp8.
void scale_fp8_products(UnitDraft& draft, const CompileOptions& options);
/// Decodes each weight that is in NF4 just before each use.
void decode_weights(UnitDraft& draft, const Parameters& parameters);

// gradients.cpp

/// For each value, whether it depends on a trainable weight, or on an incoming edge that has a gradient.
Table<ValueId, char> find_needed_gradients(const Graph& graph, const Parameters& parameters);
/// Appends the nodes that compute those gradients to the backward phase.
void differentiate(const Graph& graph, const Parameters& parameters, UnitDraft& draft);

// phases.cpp

/// Adds the forward pass without dropout as the evaluate phase.
void add_evaluation(const Graph& graph, UnitDraft& draft);
/// Has the backward phase compute what the forward phase is not to keep, each just before its first use.
void recompute(UnitDraft& draft, Recomputation mode);
/// Moves all that writes a parameter's gradient to Phase::backward_weights.
void split_backward(UnitDraft& draft);

// placing.cpp

/// Gives every value a region and an offset. Values share memory where that saves a copy, or their lives allow it.
CompiledUnit place_values(UnitDraft draft, std::int64_t chunk_tokens, DType dtype);

// costs.cpp

PhaseProfile profile_of(const CompiledUnit& unit, Phase phase, const CompileOptions& options);
/// Fills in the phases and the memory estimates of a unit that runs under autograd.
void profile_eagerly(const Graph& graph, const Parameters& parameters, const CompileOptions& options,
                     UnitProfile& profile);

}  // namespace zt
