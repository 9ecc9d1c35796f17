#pragma once

// The passes that turn a timetable into programs. Each adds its own instructions to the gaps between computes.

#include <cstdint>
#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "plan/arena.hpp"
#include "plan/inputs.hpp"
#include "plan/plan.hpp"
#include "plan/schedule.hpp"

namespace zt::planner {

/// The order of business between two computes. A rank's transfers may run one at a time, so the urgent come first,
/// and one that has to wait for another stage comes last.
enum class Priority : std::uint8_t { ready_messages, gathers, reductions, awaited_messages, waits };
using Gap = PerValue<Priority, std::vector<Instruction>, 5>;

/// One stage's program in the making.
struct ProgramDraft {
  StagePlan& stage;
  std::vector<TimedCompute> computes;
  std::vector<Gap> gaps;  ///< Gap k comes before compute k, and one more follows the last.
  std::vector<Instruction> ending;
  Rings rings;
  std::map<std::tuple<EdgeId, bool, int>, BufferId> edges;  ///< By edge, whether it is the gradient, and micro-batch.
  int transfers = 0;

  TransferId new_transfer() { return TransferId(transfers++); }
  /// Ends with a Wait for each transfer from that number on.
  void await_since(int first) {
    for (int transfer = first; transfer < transfers; ++transfer) ending.emplace_back(Wait{TransferId(transfer)});
  }
  BufferId new_buffer(RingKey ring, Purpose purpose, DType dtype, std::int64_t elements, Tier tier = Tier::device) {
    const BufferId id = stage.buffers.add({.purpose = purpose, .dtype = dtype, .elements = elements, .tier = tier});
    rings[ring].push_back(id);
    return id;
  }
};

/// Gives every compute the buffers of its regions.
void add_activations(const Inputs& inputs, ProgramDraft& draft);

/// Has activations wait on the host through each long pause in their use, if the config says so.
void offload_activations(const Inputs& inputs, ProgramDraft& draft);

/// Sends activations and their gradients between the stages.
void add_pipeline_transfers(const Inputs& inputs, std::span<ProgramDraft> drafts);

/// Gives every compute its weights, gathered if they are cut, and fetched if they are on the host.
void add_weights(const Inputs& inputs, ProgramDraft& draft);

/// Gives every compute a place for its gradients, and brings their sum to its owner.
void add_gradients(const Inputs& inputs, ProgramDraft& draft);

/// Ends a training step: agrees, updates, and refreshes the weights.
void add_update(const Inputs& inputs, ProgramDraft& draft);

/// Ends with Muon's work on the gradients, if any group is Muon's.
void add_orthogonalisation(const Inputs& inputs, ProgramDraft& draft);

/// StagePlan::share.
Program share_weights(const StagePlan& stage);

/// Lines a draft up as a program, frees each buffer after its last use, and finds it a place in the arena.
Program assemble(const Inputs& inputs, ProgramDraft& draft);

}  // namespace zt::planner
