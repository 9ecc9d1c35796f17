// Runs a compiled unit: each node is one call of a kernel, on memory that the compiler has placed.

#include <algorithm>

#include "engine/ops/all.hpp"
#include "engine/runners/runners.hpp"

namespace zt {
namespace {

class CompiledRunner final : public UnitRunner {
 public:
  CompiledRunner(const CompiledModel& model, Device& device)
      : model_(model), kernels_(device.kernels()), rotary_tables_(model, device) {}

  /// A span is what lies between two of a phase's transfers.
  void run(const UnitCall& call) override {
    int span = 0;
    model_.units[call.unit].for_each_call(call.phase, tokens_for(call), [&](const Node& node, Range chunk) {
      node.op.visit([&]<class Kind>(const Kind& op) {
        if constexpr (Kind::traits.reach == Reach::ranks) {
          ++span;
        } else if (span == call.span) {
          launch(op, PlacedNode{node, model_, call, chunk, rotary_tables_.matrices, kernels_});
        }
      });
    });
  }

 private:
  [[nodiscard]] Range tokens_for(const UnitCall& call) const {
    const NextToken& sampling = call.batch.sampling;
    if (!sampling.logits) return {0, model_.options.own_tokens()};
    const bool head = call.unit.value + 1 == std::ssize(model_.units);
    return {head ? sampling.tokens - 1 : 0, sampling.tokens};
  }

  const CompiledModel& model_;
  Kernels& kernels_;
  RotaryTables rotary_tables_;
};

}  // namespace

std::unique_ptr<UnitRunner> make_compiled_runner(const CompiledModel& model, Device& device) {
  return std::make_unique<CompiledRunner>(model, device);
}

}  // namespace zt
