#include "graph/compile.hpp"

#include <algorithm>
#include <utility>

#include "graph/passes.hpp"
#include "support/error.hpp"

namespace zt {
namespace {

/// Products lose speed on fewer rows than the least, and gain none on more than the most.
std::int64_t loss_chunk_tokens(const Graph& head, const CompileOptions& options) {
  const auto is_per_token = [](const Node& node) {
    return traits_of(node).reach != Reach::place && traits_of(node).reach != Reach::sequence;
  };
  expect(std::ranges::all_of(head.nodes, is_per_token), "a head's ops do not depend on a token's place in the batch");
  const std::int64_t tokens = options.own_tokens();
  if (options.loss_chunk_tokens > 0) return std::min(options.loss_chunk_tokens, tokens);
  const auto loss = std::ranges::find_if(
      head.nodes, [](const Node& node) { return node.op.as<op::CrossEntropy>() || node.op.as<op::TokenLoss>(); });
  const ValueInfo& logits = head.values[(*loss)[op::Loss::logits]];
  const std::int64_t least = ceil_div(options.gpu ? 1024 : 256, logits.shares);
  const std::int64_t most = ceil_div(options.gpu ? 8192 : 512, logits.shares);
  const std::int64_t budget_bytes = std::int64_t{options.gpu ? 1024 : 128} << 20;
  const std::int64_t limit = std::clamp(budget_bytes / bytes_of(logits, 1, options.dtype) / least * least, least, most);
  // Equal chunks, so that the last is not a sliver.
  const std::int64_t even = ceil_div(tokens, ceil_div(tokens, limit));
  return std::min(round_up(even, ceil_div(least, 16)), tokens);
}

CompiledUnit compile_unit(Graph graph, const Parameters& parameters, const CompileOptions& options) {
  fuse_gates(graph);
  UnitDraft draft{.values = graph.values};
  add_evaluation(graph, draft);
  // The head yields its loss and its gradients together: chunk by chunk, unless the loss needs all chunks first.
  const bool sweeps_twice = graph.is_head() && traits_of(graph.nodes.back()).reach == Reach::batch;
  draft.nodes[graph.is_head() && !sweeps_twice ? Phase::backward : Phase::forward] = graph.nodes;
  for (std::size_t index = 0; index < graph.ports.size(); ++index) {
    const Port& port = graph.ports[index];
    if (port.outgoing) {
      draft.hand_over(Phase::forward, port.value, region_of_port(index, false));
    } else if (port.edge) {
      draft.boundary[port.value] = region_of_port(index, false);
    }
  }
  differentiate(graph, parameters, draft);
  fold_sums(draft);
  recompute(draft, sweeps_twice ? Recomputation::full : options.recomputation);
  if (sweeps_twice) {
    std::vector<Node> both = std::exchange(draft.nodes[Phase::forward], {});
    both.insert(both.end(), draft.nodes[Phase::backward].begin(), draft.nodes[Phase::backward].end());
    draft.nodes[Phase::backward] = std::move(both);
  }
  if (options.split_backward && !graph.is_head()) split_backward(draft);
  scale_fp8_products(draft, options);
  decode_weights(draft, parameters);
  const std::int64_t chunk_tokens = graph.is_head() ? loss_chunk_tokens(graph, options) : options.own_tokens();
  return place_values(std::move(draft), chunk_tokens, options.dtype);
}

/// Joins the next unit to the edges of those before it, and adds its own. Returns the edge at each port.
std::vector<EdgeId> connect(Graph& graph, const CompileOptions& options, ModelProfile& profile) {
  const UnitId unit(std::ssize(profile.units));
  for (Port& port : graph.ports) {
    if (!port.edge || port.outgoing) continue;
    Edge& edge = profile.edges[port.edge];
    expect(!std::exchange(edge.consumer, unit), "an edge has one consumer");
    port.has_gradient = edge.has_gradient;
  }
  const Table<ValueId, char> needed = find_needed_gradients(graph, profile.parameters);
  std::vector<EdgeId> edges;
  for (Port& port : graph.ports) {
    edges.push_back(port.edge);
    if (!port.outgoing) continue;
    port.has_gradient = needed[port.value] != 0;
    profile.edges.resize(std::max<std::size_t>(profile.edges.size(), port.edge.value + 1));
    profile.edges[port.edge] = {
        unit, {}, bytes_of(graph.values[port.value], options.own_tokens(), options.dtype), port.has_gradient};
  }
  return edges;
}

void profile_compiled(const CompiledUnit& unit, const CompileOptions& options, UnitProfile& profile) {
  for (const Phase phase : all_phases) profile.phases[phase] = profile_of(unit, phase, options);
  // Split, the embedding's backward phase has nothing to do, but schedules count on it.
  if (profile.phases[Phase::backward_weights].runs) profile.phases[Phase::backward].runs = true;
}

std::vector<ParamId> parameters_of(const Graph& graph) {
  std::vector<ParamId> parameters;
  for (const ValueInfo& value : graph.values) {
    if (value.parameter && std::ranges::count(parameters, value.parameter) == 0) parameters.push_back(value.parameter);
  }
  return parameters;
}

}  // namespace

void CompiledUnit::for_each_call(Phase phase, Range tokens, const std::function<void(const Node&, Range)>& call) const {
  for (std::span<const Node> left = nodes[phase]; !left.empty();) {
    const auto last = std::ranges::find(left, Reach::batch, [](const Node& node) { return traits_of(node).reach; });
    const std::span<const Node> sweep(left.begin(), last == left.end() ? last : last + 1);
    for (std::int64_t first = tokens.begin; first < tokens.end; first += chunk_tokens) {
      for (const Node& node : sweep) call(node, overlap(tokens, {first, first + chunk_tokens}));
    }
    left = left.subspan(sweep.size());
  }
}

CompiledModel compile(const Model& model, const CompileOptions& options) {
  Model source = model;
  find_matrices(source, options.fp8_products);
  if (!options.eager) {
    spread_values(options, source);
    stack_products(source);
  }
  choose_encodings(source.parameters, options);

  CompiledModel compiled{.options = options, .rotations = source.rotations};
  ModelProfile& profile = compiled.profile;
  profile.parameters = std::move(source.parameters);
  profile.dtype = options.dtype;
  for (const Rotation& rotation : source.rotations)
    profile.constant_bytes += rotation.table_bytes(options.sequence_length);
  for (Unit& unit : source.units) {
    UnitProfile entry{
        .name = unit.name, .parameters = parameters_of(unit.graph), .edges = connect(unit.graph, options, profile)};
    if (options.eager) {
      profile_eagerly(unit.graph, profile.parameters, options, entry);
      compiled.graphs.add(std::move(unit.graph));
    } else {
      compiled.units.add(compile_unit(std::move(unit.graph), profile.parameters, options));
      profile_compiled(compiled.units.back(), options, entry);
    }
    profile.units.add(std::move(entry));
  }
  expect(std::ranges::all_of(profile.edges, [](const Edge& edge) { return static_cast<bool>(edge.consumer); }),
         "an edge has one consumer");
  return compiled;
}

}  // namespace zt
