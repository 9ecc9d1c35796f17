#include "plan/instruction.hpp"

#include <fmt/ranges.h>

#include <array>
#include <string>
#include <string_view>

#include "plan/plan.hpp"

namespace zt {
namespace {

struct BufferLister {
  std::vector<BufferId>& into;

  void operator()(const Compute& compute) const {
    for (const BufferId buffer : compute.regions) {
      if (buffer) into.push_back(buffer);
    }
    for (const GroupBuffer& weights : compute.weights) into.push_back(weights.buffer);
    for (const GradientTarget& gradient : compute.gradients) into.push_back(gradient.into.buffer);
  }
  void operator()(const Exchange& exchange) const {
    for (const Message& message : exchange.sends) into.push_back(message.buffer);
    for (const Message& message : exchange.receives) into.push_back(message.buffer);
  }
  void operator()(const Copy& copy) const { into = {copy.from.buffer, copy.into.buffer}; }
  void operator()(const Collective& collective) const { into.push_back(collective.data.buffer); }
  void operator()(const Redistribute& transfer) const { into = {transfer.from.buffer, transfer.into.buffer}; }
  void operator()(const Resume& /*resume*/) const {}
  void operator()(const Release& release) const { into.push_back(release.buffer); }
  void operator()(const Wait& /*wait*/) const {}
  void operator()(const Agree& /*agree*/) const {}
  void operator()(const Update& /*update*/) const {}
  void operator()(const Momentum& /*momentum*/) const {}
  void operator()(const Orthogonalise& batch) const { into = {batch.pieces, batch.assembled, batch.work}; }
};

struct Describer {
  const StagePlan& stage;
  const ModelProfile& model;

  std::string operator()(const Compute& compute) const { return phase_of(compute); }
  std::string operator()(const Resume& resume) const {
    return fmt::format("{}, span {}", phase_of(resume), resume.span);
  }
  std::string operator()(const Redistribute& transfer) const {
    constexpr std::array<std::string_view, 3> verbs{"gather", "reduce", "swap"};
    std::vector<std::string_view> along;
    for (const auto& [axis, name] :
         {std::pair(Axis::expert, "expert"), std::pair(Axis::context, "context"), std::pair(Axis::tensor, "tensor")}) {
      if (transfer.axes.has(axis)) along.emplace_back(name);
    }
    return fmt::format("{} activations over the {} ranks", verbs.at(static_cast<std::size_t>(transfer.kind)),
                       fmt::join(along, " and "));
  }
  [[nodiscard]] std::string phase_of(const auto& compute) const {
    constexpr std::array<std::string_view, phase_count> phases{"evaluate", "forward", "backward", "backward weights"};
    return fmt::format("{} {}, micro-batch {}", phases.at(static_cast<std::size_t>(compute.phase)),
                       model.units[compute.unit].name, compute.micro_batch);
  }
  std::string operator()(const Exchange& exchange) const {
    std::vector<std::string> parts;
    parts.reserve(exchange.sends.size() + exchange.receives.size());
    for (const Message& sent : exchange.sends) parts.push_back(fmt::format("send to stage {}", sent.peer_stage));
    for (const Message& got : exchange.receives) parts.push_back(fmt::format("receive from stage {}", got.peer_stage));
    return fmt::format("{}", fmt::join(parts, " and "));
  }
  std::string operator()(const Collective& collective) const {
    const int bucket = collective.bucket.value;
    if (collective.kind == Collective::Kind::all_gather) return fmt::format("gather bucket {}", bucket);
    if (collective.axes.has(Axis::ends)) return fmt::format("sum shared bucket {}", bucket);
    return fmt::format("reduce bucket {}{}", bucket, collective.axes.has(Axis::replica) ? " between replicas" : "");
  }
  std::string operator()(const Copy& copy) const {
    if (copy.transfer) {
      return fmt::format("{} {}", stage.buffers[copy.into.buffer].tier == Tier::host ? "offload" : "fetch",
                         copy.bucket ? fmt::format("bucket {}", copy.bucket.value) : "activations");
    }
    return fmt::format("{} bucket {}",
                       stage.buffers[copy.into.buffer].lifetime == Lifetime::transient ? "narrow" : "collect",
                       copy.bucket.value);
  }
  std::string operator()(const Wait& wait) const { return fmt::format("wait for transfer {}", wait.transfer.value); }
  std::string operator()(const Release& end) const { return fmt::format("release buffer {}", end.buffer.value); }
  std::string operator()(const Agree& /*agree*/) const { return "agree on loss and norm"; }
  std::string operator()(const Update& update) const { return fmt::format("update bucket {}", update.bucket.value); }
  std::string operator()(const Momentum& momentum) const {
    return fmt::format("update the momentum of bucket {}", momentum.bucket.value);
  }
  std::string operator()(const Orthogonalise& batch) const {
    return fmt::format("orthogonalise a batch of {}", batch.matrices.size());
  }
};

}  // namespace

TransferId planner::started_transfer(const Instruction& instruction) {
  if (const auto* collective = std::get_if<Collective>(&instruction)) return collective->transfer;
  if (const auto* redistribute = std::get_if<Redistribute>(&instruction)) return redistribute->transfer;
  if (const auto* exchange = std::get_if<Exchange>(&instruction)) return exchange->transfer;
  if (const auto* copy = std::get_if<Copy>(&instruction)) return copy->transfer;
  return {};
}

void planner::list_buffers(const Instruction& instruction, std::vector<BufferId>& into) {
  into.clear();
  std::visit(BufferLister{into}, instruction);
}

std::string describe(const Instruction& instruction, const StagePlan& stage, const ModelProfile& model) {
  return std::visit(Describer{stage, model}, instruction);
}

}  // namespace zt
