// Runs a unit as its model wrote it, under autograd. It is the reference for the compiled runner.

#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function_hook.h>

#include <map>
#include <utility>

#include "engine/ops/all.hpp"
#include "engine/runners/runners.hpp"
#include "support/error.hpp"

namespace zt {
namespace {

/// A parameter as autograd knows it.
struct Leaf {
  at::Tensor tensor;       ///< Keeps one Storage, since autograd saves views of it; only the memory is swapped.
  at::Tensor destination;  ///< Where its gradient is due, until it has been delivered.
  bool overwrite = false;
};

/// Moves a parameter's gradient to the engine's buffer as soon as autograd has it.
class Delivery final : public torch::autograd::PostAccumulateGradHook {
 public:
  explicit Delivery(Leaf& leaf) : leaf_(leaf) {}

  void operator()(const at::Tensor& parameter) override {
    expect(leaf_.destination.defined(), "autograd yields each expected gradient once, and no other");
    const at::Tensor destination = std::exchange(leaf_.destination, {});
    const at::Tensor gradient = std::exchange(parameter.mutable_grad(), {});
    if (leaf_.overwrite) {
      destination.copy_(gradient);
    } else {
      destination.add_(gradient);
    }
  }

 private:
  Leaf& leaf_;
};

class EagerRunner final : public UnitRunner {
 public:
  EagerRunner(const CompiledModel& model, Device& device)
      : model_(model),
        device_(device.address()),
        rotary_tables_(model, device),
        leaves_(model.profile.parameters.size()) {}

  void run(const UnitCall& call) override {
    const UnitProfile& unit = model_.profile.units[call.unit];
    expect(unit.phases[call.phase].runs, "only the phases in a unit's profile are run");
    for (const ParamId parameter : unit.phases[call.phase].weights) bind(parameter, call);
    const bool keeps_graph = unit.phases[Phase::forward].runs && unit.phases[Phase::backward].runs &&
                             model_.options.recomputation == Recomputation::none;
    const std::pair key(call.unit, call.micro_batch);
    if (call.phase == Phase::backward) {
      expect(!keeps_graph || traces_.contains(key), "a backward phase follows its forward");
      const Trace trace = keeps_graph ? std::move(traces_.extract(key).mapped()) : forward(call, true);
      backward(trace, call);
      return;
    }
    const bool records = keeps_graph && call.phase == Phase::forward;
    const Trace trace = forward(call, records);
    const Graph& graph = model_.graphs[call.unit];
    for (std::size_t port = 0; port < graph.ports.size(); ++port) {
      if (graph.ports[port].outgoing) region(call, port, false).copy_(trace.at_ports[port].detach());
    }
    if (records) traces_[key] = trace;
  }

 private:
  /// The ends of one unit's autograd graph for one micro-batch.
  struct Trace {
    std::vector<at::Tensor> at_ports;
    at::Tensor loss;  ///< Of the head.
    std::vector<at::Tensor> side_losses;
  };

  /// Points a parameter at the memory where it now is.
  void bind(ParamId id, const UnitCall& call) {
    Leaf& leaf = leaves_[id];
    void* const memory = call.parameters[id.value].weights;
    expect(memory != nullptr, "a call brings the weights that its profile lists");
    if (leaf.tensor.defined()) {
      leaf.tensor.storage().set_data_ptr_noswap({memory, leaf.tensor.device()});
      return;
    }
    const Parameter& parameter = model_.profile.parameters[id];
    leaf.tensor = parameter.nf4_block > 0
                      ? aten::view_of(memory, at::kByte, nf4_bytes(parameter.values(), parameter.nf4_block), device_)
                      : shaped_like(id, memory, parameter.is_fp32 ? DType::f32 : model_.options.dtype).detach();
    if (!parameter.trainable) return;
    leaf.tensor.set_requires_grad(true);
    torch::autograd::impl::set_post_acc_grad_hooks(leaf.tensor, std::make_unique<Delivery>(leaf));
  }

  [[nodiscard]] at::Tensor shaped_like(ParamId id, void* memory, DType dtype) const {
    const Parameter& parameter = model_.profile.parameters[id];
    return aten::view_of(memory, aten::scalar_type(dtype), parameter.values(), device_).view(parameter.shape);
  }

  [[nodiscard]] at::Tensor values_of(ParamId id) const {
    const Parameter& parameter = model_.profile.parameters[id];
    if (parameter.nf4_block == 0) return leaves_[id].tensor;
    return aten::decode(leaves_[id].tensor, parameter.nf4_block)
        .to(aten::scalar_type(model_.options.dtype))
        .view(parameter.shape);
  }

  [[nodiscard]] at::Tensor region(const UnitCall& call, std::size_t port, bool gradient) const {
    void* const memory = call.regions[region_of_port(port, gradient)];
    expect(memory != nullptr, "a call brings the regions that its profile lists");
    const Graph& graph = model_.graphs[call.unit];
    const std::int64_t columns = graph.values[graph.ports[port].value].columns;
    return aten::view_of({memory, model_.options.dtype, model_.options.tokens(), columns, columns}, device_);
  }

  Trace forward(const UnitCall& call, bool records) {
    const at::AutoGradMode mode(records);
    const Graph& graph = model_.graphs[call.unit];
    Table<ValueId, at::Tensor> tensors(graph.values.size());
    for (const ValueId value : graph.values.ids()) {
      if (const ParamId parameter = graph.values[value].parameter) tensors[value] = values_of(parameter);
    }
    Trace trace{std::vector<at::Tensor>(graph.ports.size())};
    for (std::size_t index = 0; index < graph.ports.size(); ++index) {
      const Port& port = graph.ports[index];
      if (!port.edge || port.outgoing) continue;
      trace.at_ports[index] = tensors[port.value] =
          region(call, index, false).set_requires_grad(records && port.has_gradient);
    }
    const at::Tensor last = run_nodes(graph, call, tensors, trace.side_losses);
    for (std::size_t index = 0; index < graph.ports.size(); ++index) {
      if (graph.ports[index].outgoing) trace.at_ports[index] = tensors[graph.ports[index].value];
    }
    if (!graph.is_head()) return trace;
    trace.loss = last;
    aten::view_of(call.batch.loss_sum, at::kDouble, 1, device_).add_(last.detach());
    return trace;
  }

  /// Returns the last node's result. Each tensor is let go after its last reader, as a program's locals would be.
  at::Tensor run_nodes(const Graph& graph, const UnitCall& call, Table<ValueId, at::Tensor>& tensors,
                       std::vector<at::Tensor>& side_losses) const {
    std::map<ValueId, int> readers_left;
    for (const Node& node : graph.nodes) {
      for (const ValueId input : node.inputs) ++readers_left[input];
    }
    for (const Port& port : graph.ports) readers_left[port.value] += port.outgoing ? 1 : 0;
    std::vector<at::Tensor> results;
    for (const Node& node : graph.nodes) {
      EagerNode eager{{node, graph.values}, call, model_.options, device_, rotary_tables_.matrices, side_losses};
      for (const ValueId input : node.inputs) {
        eager.inputs.push_back(input ? tensors[input] : at::Tensor());
        if (input && --readers_left[input] == 0) tensors[input].reset();
      }
      results = visit_model_op<Tensors>(node.op, [&](const auto& op) { return define(op, eager); });
      for (std::size_t slot = 0; slot < std::min(results.size(), node.outputs.size()); ++slot) {
        tensors[node.outputs[slot]] = results[slot];
      }
    }
    return results.front();
  }

  void backward(const Trace& trace, const UnitCall& call) {
    const Graph& graph = model_.graphs[call.unit];
    const std::vector<ParamId>& expected = model_.profile.units[call.unit].phases[Phase::backward].gradients;
    for (const ParamId id : expected) {
      const ParameterMemory& memory = call.parameters[id.value];
      leaves_[id].destination = shaped_like(id, memory.gradient.data, memory.gradient.dtype);
      leaves_[id].overwrite = memory.overwrite;
    }
    std::vector<at::Tensor> results;
    std::vector<at::Tensor> seeds;
    if (graph.is_head()) {
      results = {trace.loss};
      seeds = {aten::view_of(call.batch.gradient_scale, at::kFloat, 1, device_).squeeze()};
    }
    for (std::size_t port = 0; port < graph.ports.size(); ++port) {
      if (!graph.ports[port].outgoing || !graph.ports[port].has_gradient) continue;
      results.push_back(trace.at_ports[port]);
      seeds.push_back(region(call, port, true));
    }
    for (const at::Tensor& loss : trace.side_losses) {
      results.push_back(loss);
      seeds.push_back(loss.new_ones({}));
    }
    torch::autograd::backward(results, seeds);
    for (const ParamId id : expected) {
      if (leaves_[id].destination.defined()) {
        throw RunError("autograd delivered no gradient for {}", model_.profile.parameters[id].parts.front().name);
      }
    }
    for (std::size_t port = 0; port < graph.ports.size(); ++port) {
      if (graph.ports[port].outgoing || !graph.ports[port].has_gradient) continue;
      region(call, port, true).copy_(trace.at_ports[port].grad());
    }
  }

  const CompiledModel& model_;
  DeviceAddress device_;
  RotaryTables rotary_tables_;
  Table<ParamId, Leaf> leaves_;  ///< Never resized: the hooks refer to its entries.
  std::map<std::pair<UnitId, int>, Trace> traces_;
};

}  // namespace

std::unique_ptr<UnitRunner> make_eager_runner(const CompiledModel& model, Device& device) {
  return std::make_unique<EagerRunner>(model, device);
}

}  // namespace zt
