#include "graph/compile.hpp"

#include <algorithm>

#include "graph/passes.hpp"
#include "support/error.hpp"

namespace zt {
namespace {

/// Products lose speed on fewer rows than the least, and gain none on more than the most.
std::int64_t loss_chunk_tokens(const Graph& head, const CompileOptions& options) {
  const auto is_per_token = [](const Node& node) { return traits_of(node).reach == Reach::token; };
  expect(std::ranges::all_of(head.nodes, is_per_token), "a head's ops do not depend on a token's place in the batch");
  if (options.loss_chunk_tokens > 0) return std::min(options.loss_chunk_tokens, options.tokens());
  const std::int64_t least = options.gpu ? 1024 : 256;
  const std::int64_t most = options.gpu ? 8192 : 512;
  const std::int64_t budget_bytes = std::int64_t{options.gpu ? 1024 : 128} << 20;
  const std::int64_t token_bytes = bytes_of(head.values[head.nodes.back()[op::CrossEntropy::logits]], 1, options.dtype);
  const std::int64_t limit = std::clamp(budget_bytes / token_bytes / least * least, least, most);
  // Equal chunks, so that the last is not a sliver.
  const std::int64_t even = ceil_div(options.tokens(), ceil_div(options.tokens(), limit));
  return std::min(round_up(even, least / 16), options.tokens());
}

void add_training(const Graph& graph, const Parameters& parameters, bool input_gradient, UnitDraft& draft) {
  // The head yields its loss and its gradients together.
  draft.nodes[graph.output ? Phase::forward : Phase::backward] = graph.nodes;
  if (graph.output) draft.hand_over(Phase::forward, graph.output, Region::output);
  differentiate(graph, parameters, input_gradient, draft);
}

CompiledUnit compile_unit(Graph graph, const Parameters& parameters, bool input_gradient,
                          const CompileOptions& options) {
  fuse_gates(graph);
  UnitDraft draft{.values = graph.values};
  if (graph.input) draft.boundary[graph.input] = Region::input;
  add_evaluation(graph, draft);
  add_training(graph, parameters, input_gradient, draft);
  fold_sums(draft);
  recompute(draft, options.recomputation);
  if (options.split_backward && graph.output) split_backward(draft);
  const std::int64_t chunk_tokens = graph.output ? options.tokens() : loss_chunk_tokens(graph, options);
  return place_values(std::move(draft), chunk_tokens, options.dtype);
}

void profile_compiled(const CompiledUnit& unit, const CompileOptions& options, UnitProfile& profile) {
  for (const Phase phase : all_phases) profile.phases[phase] = profile_of(unit, phase, options);
  // Split, the embedding's backward phase has nothing to do, but schedules count on it.
  if (profile.phases[Phase::backward_weights].runs) {
    profile.phases[Phase::backward].runs = true;
    profile.phases[Phase::backward].reads[Region::output_gradient] = true;
  }
}

std::vector<ParamId> parameters_of(const Graph& graph) {
  std::vector<ParamId> parameters;
  for (const ValueInfo& value : graph.values) {
    if (value.parameter && std::ranges::count(parameters, value.parameter) == 0) parameters.push_back(value.parameter);
  }
  return parameters;
}

}  // namespace

CompiledModel compile(const Model& model, const CompileOptions& options) {
  Model source = model;
  if (!options.eager) stack_products(source);

  CompiledModel compiled{.options = options, .rotation = source.rotation};
  ModelProfile& profile = compiled.profile;
  profile.parameters = std::move(source.parameters);
  profile.dtype = options.dtype;
  profile.constant_bytes = options.sequence_length * 2 * std::ssize(source.rotation.frequencies) * size_of(DType::f32);
  bool follows_trainable = false;
  for (Unit& unit : source.units) {
    UnitProfile entry{.name = unit.name, .parameters = parameters_of(unit.graph)};
    if (options.eager) {
      profile_eagerly(unit.graph, profile.parameters, follows_trainable, options, entry);
      compiled.graphs.add(std::move(unit.graph));
    } else {
      compiled.units.add(compile_unit(std::move(unit.graph), profile.parameters, follows_trainable, options));
      profile_compiled(compiled.units.back(), options, entry);
    }
    for (const ParamId parameter : entry.parameters) follows_trainable |= profile.parameters[parameter].trainable;
    profile.units.add(std::move(entry));
  }
  return compiled;
}

}  // namespace zt
