#pragma once

#include "plan/verify/rules.hpp"

namespace zt::verifier {

/// Holds each instruction to the memory that it can reach: kernels and the network only the device's.
struct TierRules {
  const StagePlan& stage;
  const Site& site;

  void operator()(const Compute& compute) const {
    for (const BufferId region : compute.regions) on_device(region);
    for (const GroupBuffer& weights : compute.weights) on_device(weights.buffer);
    for (const GradientTarget& gradient : compute.gradients) on_device(gradient.into.buffer);
  }
  void operator()(const Collective& collective) const {
    for (const BucketView* view : {&collective.data, &collective.source}) on_device(view->buffer);
  }
  void operator()(const Exchange& exchange) const {
    for (const std::vector<Message>* messages : {&exchange.sends, &exchange.receives}) {
      for (const Message& message : *messages) on_device(message.buffer);
    }
  }
  void operator()(const Orthogonalise& batch) const {
    for (const BufferId buffer : {batch.pieces, batch.assembled, batch.work}) on_device(buffer);
  }
  void operator()(const Copy& copy) const {
    const auto [nearer, further] = std::minmax({tier_of(copy.from.buffer), tier_of(copy.into.buffer)});
    site.require(nearer == Tier::device && further == (copy.transfer ? Tier::host : Tier::device), Rule::buffers,
                 "a copy is a transfer exactly if it is between the device and the host");
  }
  /// The others name no buffer, or those of a Compute.
  void operator()(const auto& /*instruction*/) const {}

  /// One that does not exist is another rule's fault.
  [[nodiscard]] Tier tier_of(BufferId id) const {
    return id && id.value < std::ssize(stage.buffers) ? stage.buffers[id].tier : Tier::device;
  }
  void on_device(BufferId id) const {
    site.require(tier_of(id) == Tier::device, Rule::buffers, "it touches memory that is not the device's");
  }
};

}  // namespace zt::verifier
