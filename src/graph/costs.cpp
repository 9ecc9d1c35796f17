// What a phase touches and costs: exact for a compiled unit, and estimated for what LibTorch allocates.

#include <algorithm>
#include <set>

#include "graph/passes.hpp"

namespace zt {
namespace {

constexpr std::int64_t fp32_bytes = size_of(DType::f32);

void add_once(std::vector<ParamId>& list, ParamId parameter) {
  if (std::ranges::count(list, parameter) == 0) list.push_back(parameter);
}

Cost cost_of(const SizedNode& sized) {
  return sized.node.op.visit([&](const auto& op) { return op.cost(sized); });
}

/// For a share of a rank's own tokens. Views and transfers have none.
std::optional<Work> work_of(const SizedNode& sized, double share) {
  const Cost cost = cost_of(sized);
  if (cost.flops == 0) return std::nullopt;
  Work work{cost.arithmetic, share * cost.flops, share * static_cast<double>(cost.bytes.value_or(cost.library_bytes))};
  if (cost.bytes) return work;
  const CompileOptions& options = sized.options;
  for (const std::vector<ValueId>* operands : {&sized.node.inputs, &sized.node.outputs}) {
    for (const ValueId id : *operands) {
      if (!id) continue;
      const ValueInfo& value = sized.values[id];
      std::int64_t width = size_of(value.parameter ? options.dtype : value.dtype_in(options.dtype));
      if (value.kind == ValueInfo::Kind::gradient) width = 2 * size_of(options.gradient_dtype);
      work.bytes += (value.is_per_token() ? share : 1) *
                    static_cast<double>(value.rows_for(options.own_tokens()) * value.columns * width);
    }
  }
  return work;
}

Work repeated(const Work& work, int times) {
  return {work.arithmetic, times * work.flops, times * work.bytes, times * work.kernels};
}

/// ATen takes several kernels for what one of ours does, each with a pass over memory.
Work unfused(Work work) {
  constexpr int kernels = 4;
  work.kernels *= kernels;
  if (work.arithmetic == Arithmetic::slight) work.bytes *= kernels;
  return work;
}

/// What the ATen definitions allocate in one unit.
struct EagerMemory {
  std::int64_t held_bytes = 0;      ///< By autograd, from forward to backward.
  std::int64_t forward_bytes = 0;   ///< Beside those, at the worst moment.
  std::int64_t backward_bytes = 0;  ///< Likewise.
};

EagerMemory estimate_eager_memory(const Graph& graph, const Parameters& parameters, const CompileOptions& options) {
  EagerMemory memory;
  std::set<ValueId> saved;
  for (const Node& node : graph.nodes) {
    const auto held =
        visit_model_op<Saved>(node.op, [&](const auto& op) { return op.saved({{node, graph.values}, options}); });
    memory.held_bytes += held.other_bytes;
    for (const In input : held.inputs) saved.insert(node[input]);
    // A loss works on an fp32 copy of its input.
    const std::int64_t result_bytes = node.result() && !node.op.as<op::TokenLoss>()
                                          ? bytes_of(graph.values[node.result()], options.tokens(), options.dtype)
                                          : bytes_of(graph.values[node.inputs.front()], options.tokens(), DType::f32);
    std::int64_t weight_elements = 0;
    for (const ValueId input : node.inputs) {
      if (!input || !graph.values[input].parameter) continue;
      const Parameter& weight = parameters[graph.values[input].parameter];
      weight_elements += weight.values();
      if (weight.nf4_block > 0) memory.held_bytes += weight.values() * size_of(options.dtype);
    }
    const std::int64_t widening = held.widens_weights ? weight_elements * fp32_bytes : 0;
    memory.forward_bytes = std::max(memory.forward_bytes, result_bytes + widening);
    const std::int64_t gradient_bytes = (weight_elements * size_of(options.dtype)) + widening;
    memory.backward_bytes = std::max({memory.backward_bytes, 2 * result_bytes, result_bytes + gradient_bytes});
  }
  for (const Port& port : graph.ports) {
    if (port.outgoing) saved.insert(port.value);
  }
  for (const Port& port : graph.ports) {
    if (!port.outgoing) saved.erase(port.value);
  }
  for (const ValueId value : saved) memory.held_bytes += bytes_of(graph.values[value], options.tokens(), options.dtype);
  return memory;
}

void add_spans(const CompiledUnit& unit, Phase phase, const CompileOptions& options, PhaseProfile& profile) {
  unit.for_each_call(phase, {0, options.own_tokens()}, [&](const Node& node, Range chunk) {
    const auto slice_of = [&](ValueId value) {
      const Place& place = unit.places[value];
      const std::int64_t token_bytes = bytes_of(unit.values[value], 1, options.dtype);
      const std::int64_t skipped = place.region == Region::scratch ? 0 : chunk.begin;
      return RegionSlice{place.region,
                         Range{0, chunk.size() * token_bytes}.shifted(place.offset_bytes + (skipped * token_bytes))};
    };
    const double share = static_cast<double>(chunk.size()) / static_cast<double>(options.own_tokens());
    if (const auto work = work_of({{node, unit.values}, options, phase}, share)) profile.spans.back().push_back(*work);
    const std::optional<Redistribution> transfer = redistribution_of(node);
    if (!transfer) return;
    const DType dtype = unit.values[node.result()].kind == ValueInfo::Kind::activation ? options.dtype : DType::f32;
    profile.redistributions.push_back(
        {transfer->kind, transfer->axes, dtype, slice_of(node.inputs.front()), slice_of(node.result())});
    profile.spans.emplace_back();
  });
}

/// The same without a look at each chunk, of which there may be millions.
void add_only_span(const CompiledUnit& unit, Phase phase, const CompileOptions& options, PhaseProfile& profile) {
  const auto chunks = static_cast<int>(ceil_div(options.own_tokens(), unit.chunk_tokens));
  for (const Node& node : unit.nodes[phase]) {
    if (const auto work = work_of({{node, unit.values}, options, phase}, 1.0 / chunks))
      profile.spans.front().push_back(repeated(*work, chunks));
  }
}

}  // namespace

PhaseProfile profile_of(const CompiledUnit& unit, Phase phase, const CompileOptions& options) {
  PhaseProfile profile{.runs = !unit.nodes[phase].empty()};
  for (const Node& node : unit.nodes[phase]) {
    const Cost cost = cost_of({{node, unit.values}, options, phase});
    profile.flops += cost.flops;
    profile.library_bytes = std::max(profile.library_bytes, cost.library_bytes);
    for (const ValueId input : node.inputs) {
      if (!input) continue;
      if (const ParamId parameter = unit.values[input].parameter) {
        add_once(profile.weights, parameter);
      } else if (profile.written_bytes[unit.places[input].region] == 0) {
        profile.reads[unit.places[input].region] = 1;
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
      const std::int64_t rows =
          value.rows_for(place.region == Region::scratch ? unit.chunk_tokens : options.own_tokens());
      const std::int64_t end =
          place.offset_bytes + ((((rows - 1) * place.stride) + value.columns) * size_of(value.dtype_in(options.dtype)));
      profile.written_bytes[place.region] = std::max(profile.written_bytes[place.region], end);
    }
  }
  const bool transfers =
      std::ranges::any_of(unit.nodes[phase], [](const Node& node) { return traits_of(node).reach == Reach::ranks; });
  (transfers ? add_spans : add_only_span)(unit, phase, options, profile);
  return profile;
}

void profile_eagerly(const Graph& graph, const Parameters& parameters, const CompileOptions& options,
                     UnitProfile& profile) {
  const EagerMemory memory = estimate_eager_memory(graph, parameters, options);
  PhaseProfile forward{.runs = true, .weights = profile.parameters, .library_bytes = 3 * memory.forward_bytes};
  for (const Node& node : graph.nodes) {
    const std::optional<Work> work = work_of({{node, graph.values}, options}, 1);
    if (!work) continue;
    forward.flops += work->flops;
    forward.spans.front().push_back(unfused(*work));
  }
  PhaseProfile backward = forward;
  for (std::size_t index = 0; index < graph.ports.size(); ++index) {
    const Port& port = graph.ports[index];
    if (!port.edge) continue;
    const std::int64_t bytes = bytes_of(graph.values[port.value], options.tokens(), options.dtype);
    const Region value = region_of_port(index, false);
    const Region gradient = region_of_port(index, true);
    if (port.outgoing) {
      forward.written_bytes[value] = bytes;
      backward.reads[gradient] = port.has_gradient ? 1 : 0;
    } else {
      forward.reads[value] = backward.reads[value] = 1;
      backward.written_bytes[gradient] = port.has_gradient ? bytes : 0;
    }
  }
  profile.phases[Phase::evaluate] = forward;
  if (!graph.is_head()) profile.phases[Phase::forward] = forward;

  for (const ParamId parameter : profile.parameters) {
    if (parameters[parameter].trainable) backward.gradients.push_back(parameter);
  }
  if (backward.gradients.empty() && std::ranges::none_of(graph.ports, &Port::has_gradient)) return;
  const bool runs_forward = graph.is_head() || options.recomputation != Recomputation::none;
  const int passes = runs_forward ? 3 : 2;
  backward.flops *= passes;
  for (Work& work : backward.spans.front()) work = repeated(work, passes);
  backward.library_bytes = memory.backward_bytes + (runs_forward ? memory.held_bytes : 0);
  profile.phases[Phase::backward] = backward;
  if (runs_forward) return;
  profile.autograd_bytes = memory.held_bytes;
  profile.phases[Phase::forward].library_bytes = memory.forward_bytes;
}

}  // namespace zt
