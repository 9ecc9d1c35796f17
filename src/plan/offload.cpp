// Sends activations to the host, and fetches them back. Offloaded weights and gradients travel with their passes.

#include <map>

#include "plan/passes.hpp"

namespace zt::planner {
namespace {

/// Each copy runs behind one compute, so from one use to the next, it takes this many to free the memory for any.
constexpr std::size_t shortest_pause = 4;

struct Use {
  std::size_t compute = 0;
  Region region = Region::scratch;
};

std::map<BufferId, std::vector<Use>> uses_of_activations(const Inputs& inputs, const ProgramDraft& draft) {
  std::map<BufferId, std::vector<Use>> uses;
  for (std::size_t k = 0; k < draft.computes.size(); ++k) {
    const Compute& compute = draft.computes[k].compute;
    for (const Region region : inputs.profile(compute.unit, compute.phase).regions()) {
      const BufferId buffer = compute.regions[region];
      if (draft.stage.buffers[buffer].purpose == Purpose::activations) uses[buffer].push_back({k, region});
    }
  }
  return uses;
}

}  // namespace

void offload_activations(const Inputs& inputs, ProgramDraft& draft) {
  if (inputs.config.offload.activations == Tier::device) return;
  // Copies a buffer to a new one for that use, behind the compute that follows the gap.
  const auto copy = [&](BufferId from, Tier tier, const Use& use, std::size_t gap) {
    const Compute& user = draft.computes[use.compute].compute;
    const RingKey ring{tier == Tier::host ? Holds::offloaded : Holds::fetched, user.unit.value, user.phase, use.region};
    const Buffer like = draft.stage.buffers[from];
    const BufferId into = draft.new_buffer(ring, like.purpose, like.dtype, like.elements, tier);
    const TransferId transfer = draft.new_transfer();
    draft.gaps[gap][Priority::gathers].emplace_back(Copy{.from = {from}, .into = {into}, .transfer = transfer});
    draft.gaps[gap + 1][Priority::waits].emplace_back(Wait{transfer});
    return into;
  };
  for (const auto& [written, uses] : uses_of_activations(inputs, draft)) {
    BufferId on_device = written;
    BufferId on_host;
    for (std::size_t i = 1; i < uses.size(); ++i) {
      if (uses[i].compute - uses[i - 1].compute >= shortest_pause) {
        if (!on_host) on_host = copy(on_device, Tier::host, uses[i - 1], uses[i - 1].compute + 1);
        on_device = copy(on_host, Tier::device, uses[i], uses[i].compute - 1);
      }
      draft.computes[uses[i].compute].compute.regions[uses[i].region] = on_device;
    }
  }
}

}  // namespace zt::planner
