// What a phase touches and costs: exact for a compiled unit, and estimated for what LibTorch allocates.

#include <algorithm>
#include <set>

#include "graph/passes.hpp"

namespace zt {
namespace {

using Values = Table<ValueId, ValueInfo>;

constexpr std::int64_t fp32_bytes = size_of(DType::f32);

void add_once(std::vector<ParamId>& list, ParamId parameter) {
  if (std::ranges::count(list, parameter) == 0) list.push_back(parameter);
}

double attention_flops(const op::Attention& attention, std::int64_t query_columns, const CompileOptions& options) {
  const auto length = static_cast<double>(options.sequence_length);
  const double window = attention.window > 0 ? std::min(length, static_cast<double>(attention.window)) : length;
  const double keys_per_query = window - (window * (window - 1) / (2 * length));
  return 4 * static_cast<double>(options.tokens() * query_columns) * keys_per_query;
}

double flops_of(const Node& node, const Values& values, const CompileOptions& options) {
  const auto tokens = static_cast<double>(options.tokens());
  const std::int64_t columns = values[node.input(0)].columns;
  if (const auto* product = std::get_if<op::Product>(&node.op)) {
    const ValueId other = product->transpose_a ? node.input(1) : node.output(0);
    return 2 * tokens * static_cast<double>(columns * values[other].columns);
  }
  if (const auto* attention = std::get_if<op::Attention>(&node.op)) {
    return attention_flops(*attention, columns, options);
  }
  if (const auto* backward = std::get_if<op::AttentionBackward>(&node.op)) {
    // Five products, against the forward's two.
    return 2.5 * attention_flops(backward->forward, columns, options);
  }
  return (values[node.input(0)].kind == ValueInfo::Kind::row ? 1 : tokens) * static_cast<double>(columns);
}

std::int64_t library_bytes_of(const Node& node, const Values& values, const CompileOptions& options) {
  const std::optional<AttentionProblem> problem = attention_problem(node, values, options);
  return options.gpu && problem ? attention_workspace_bytes(*problem, *options.gpu, node.is<op::AttentionBackward>())
                                : 0;
}

/// What the ATen definitions allocate in one unit.
struct EagerMemory {
  std::int64_t held_bytes = 0;      ///< By autograd, from forward to backward.
  std::int64_t forward_bytes = 0;   ///< Beside those, at the worst moment.
  std::int64_t backward_bytes = 0;  ///< Likewise.
};

/// What autograd holds for a node, beside the operands that saved_operands lists.
std::int64_t held_temporaries(const Node& node, const Values& values, const CompileOptions& options) {
  const std::int64_t elements = options.tokens() * values[node.input(0)].columns;
  const bool narrow = options.dtype != DType::f32;
  if (node.is<op::Norm>()) return elements * fp32_bytes * (narrow ? 2 : 1);
  if (node.is<op::Dropout>()) return elements;
  if (node.is<op::CrossEntropy>()) return elements * fp32_bytes;
  const auto* attention = std::get_if<op::Attention>(&node.op);
  if (attention == nullptr) return 0;
  const std::int64_t scores = options.tokens() * options.sequence_length;
  if (attention->mask.probability > 0) {
    return (3 * elements * fp32_bytes) + (scores * values[node.output(1)].columns * ((2 * fp32_bytes) + 1));
  }
  const bool widened = narrow && !options.gpu;
  return ((widened ? 4 : 3) * elements + scores) * (widened ? fp32_bytes : size_of(options.dtype));
}

std::vector<ValueId> saved_operands(const Node& node, const CompileOptions& options) {
  if (node.is<op::Product>() || (node.is<op::Norm>() && options.dtype == DType::f32)) return {node.input(0)};
  return node.is<op::Activate>() ? node.inputs : std::vector<ValueId>();
}

EagerMemory estimate_eager_memory(const Graph& graph, const Parameters& parameters, const CompileOptions& options) {
  EagerMemory memory;
  std::set<ValueId> saved{graph.output};
  const bool widened = options.dtype != DType::f32 && !options.gpu;
  for (const Node& node : graph.nodes) {
    const std::int64_t temporaries = held_temporaries(node, graph.values, options);
    memory.held_bytes += temporaries;
    for (const ValueId operand : saved_operands(node, options)) saved.insert(operand);
    const ValueId result = node.outputs.empty() ? node.input(0) : node.output(0);
    const std::int64_t result_bytes =
        bytes_of(graph.values[result], options.tokens(), node.is<op::CrossEntropy>() ? DType::f32 : options.dtype);
    std::int64_t weight_elements = 0;
    for (const ValueId input : node.inputs) {
      if (input && graph.values[input].parameter)
        weight_elements += parameters[graph.values[input].parameter].elements();
    }
    const std::int64_t widening = widened && node.is<op::Product>() ? weight_elements * fp32_bytes : 0;
    memory.forward_bytes = std::max(memory.forward_bytes, result_bytes + widening);
    const std::int64_t gradient_bytes = (weight_elements * size_of(options.dtype)) + widening;
    memory.backward_bytes = std::max({memory.backward_bytes, 2 * result_bytes, result_bytes + gradient_bytes});
  }
  for (const ValueId value : saved) {
    if (value && value != graph.input)
      memory.held_bytes += bytes_of(graph.values[value], options.tokens(), options.dtype);
  }
  return memory;
}

}  // namespace

std::optional<AttentionProblem> attention_problem(const Node& node, const Values& values,
                                                  const CompileOptions& options) {
  const auto* backward = std::get_if<op::AttentionBackward>(&node.op);
  const auto* attention = backward != nullptr ? &backward->forward : std::get_if<op::Attention>(&node.op);
  if (attention == nullptr) return std::nullopt;
  return AttentionProblem{
      .dtype = options.dtype,
      .rows = options.rows,
      .sequence_length = options.sequence_length,
      .heads = values[node.input(0)].columns / attention->head_dim,
      .kv_heads = values[node.input(2)].columns / attention->head_dim,
      .head_dim = attention->head_dim,
      .window = attention->window,
      .segments = most_segments_per_call(options.rows, options.sequence_length, options.examples_per_row),
      .drops = attention->mask.probability > 0};
}

PhaseProfile profile_of(const CompiledUnit& unit, Phase phase, const CompileOptions& options) {
  PhaseProfile profile{.runs = !unit.nodes[phase].empty()};
  for (const Node& node : unit.nodes[phase]) {
    profile.flops += flops_of(node, unit.values, options);
    profile.library_bytes = std::max(profile.library_bytes, library_bytes_of(node, unit.values, options));
    for (const ValueId input : node.inputs) {
      if (!input) continue;
      if (const ParamId parameter = unit.values[input].parameter) {
        add_once(profile.weights, parameter);
      } else if (profile.written_bytes[unit.places[input].region] == 0) {
        profile.reads[unit.places[input].region] = true;
      }
    }
    for (const ValueId output : node.outputs) {
      if (!output) continue;
      const ValueInfo& value = unit.values[output];
      if (value.parameter) {
        add_once(profile.gradients, value.parameter);
        continue;
      }
      const Place& place = unit.places[output];
      const std::int64_t tokens = place.region == Region::scratch ? unit.chunk_tokens : options.tokens();
      const std::int64_t end = place.offset_bytes + bytes_of({value.kind, place.stride}, tokens - 1, options.dtype) +
                               (value.kind == ValueInfo::Kind::row ? 0 : bytes_of(value, 1, options.dtype));
      profile.written_bytes[place.region] = std::max(profile.written_bytes[place.region], end);
    }
  }
  return profile;
}

void profile_eagerly(const Graph& graph, const Parameters& parameters, bool input_gradient,
                     const CompileOptions& options, UnitProfile& profile) {
  const auto bytes = [&](ValueId value) {
    return value ? bytes_of(graph.values[value], options.tokens(), options.dtype) : 0;
  };
  const EagerMemory memory = estimate_eager_memory(graph, parameters, options);
  PhaseProfile forward{.runs = true, .weights = profile.parameters, .library_bytes = 3 * memory.forward_bytes};
  forward.reads[Region::input] = static_cast<bool>(graph.input);
  for (const Node& node : graph.nodes) forward.flops += flops_of(node, graph.values, options);

  PhaseProfile backward = forward;
  forward.written_bytes[Region::output] = bytes(graph.output);
  profile.phases[Phase::evaluate] = forward;
  if (options.logits) return;
  if (graph.output) profile.phases[Phase::forward] = forward;

  for (const ParamId parameter : profile.parameters) {
    if (parameters[parameter].trainable) backward.gradients.push_back(parameter);
  }
  if (backward.gradients.empty() && !input_gradient) return;
  const bool runs_forward = !graph.output || options.recomputation != Recomputation::none;
  backward.reads[Region::output_gradient] = static_cast<bool>(graph.output);
  backward.written_bytes[Region::input_gradient] = input_gradient ? bytes(graph.input) : 0;
  backward.flops *= runs_forward ? 3 : 2;
  backward.library_bytes = memory.backward_bytes + (runs_forward ? memory.held_bytes : 0);
  profile.phases[Phase::backward] = backward;
  if (runs_forward) return;
  profile.autograd_bytes = memory.held_bytes;
  profile.phases[Phase::forward].library_bytes = memory.forward_bytes;
}

}  // namespace zt
