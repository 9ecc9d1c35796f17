#pragma once

#include "plan/verify/rules.hpp"

namespace zt::verifier {

/// Holds a phase that has begun to its profile: each redistribution is started, then awaited, and then followed by the
/// next span, with nothing else between. All of those use the buffers of the Compute, which therefore stay as they
/// were.
class SpanRules {
 public:
  SpanRules(const ModelProfile& model, const Site& site) : model_(model), site_(site) {}

  void admit(const Instruction& instruction) {
    const auto* transfer = std::get_if<Redistribute>(&instruction);
    const auto* resume = std::get_if<Resume>(&instruction);
    if (left_.empty()) {
      site_.require(transfer == nullptr && resume == nullptr, Rule::activations,
                    "it belongs to no phase that has begun");
      if (const auto* compute = std::get_if<Compute>(&instruction)) begin(*compute);
    } else if (!started_) {
      site_.require(transfer != nullptr && is_next(*transfer), Rule::activations,
                    "it is not the transfer that the phase needs next");
      started_ = transfer->transfer;
    } else if (!awaited_) {
      const auto* wait = std::get_if<Wait>(&instruction);
      site_.require(wait != nullptr && wait->transfer == started_, Rule::buffers,
                    "the phase's transfer is still in flight");
      awaited_ = true;
    } else {
      site_.require(resume != nullptr && *resume == next_, Rule::activations, "it is not the phase's next span");
      ++next_.span;
      left_ = left_.subspan(1);
      started_ = {};
      awaited_ = false;
    }
  }

  void finish() const { site_.require(left_.empty(), Rule::activations, "a phase is left unfinished"); }

 private:
  void begin(const Compute& compute) {
    compute_ = &compute;
    next_ = {compute.unit, compute.phase, compute.micro_batch};
    left_ = model_.units[compute.unit].phases[compute.phase].redistributions;
  }

  [[nodiscard]] bool is_next(const Redistribute& transfer) const {
    const Redistribution& wanted = left_.front();
    const auto bound = [&](const RegionSlice& slice) {
      return BufferSlice{compute_->regions[slice.region], slice.bytes};
    };
    return transfer.kind == wanted.kind && transfer.axes == wanted.axes && transfer.dtype == wanted.dtype &&
           transfer.from == bound(wanted.from) && transfer.into == bound(wanted.into);
  }

  const ModelProfile& model_;
  const Site& site_;
  const Compute* compute_ = nullptr;
  std::span<const Redistribution> left_;
  Resume next_;
  TransferId started_;
  bool awaited_ = false;
};

}  // namespace zt::verifier
