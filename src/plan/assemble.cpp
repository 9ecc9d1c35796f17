#include <algorithm>
#include <utility>

#include "plan/instruction.hpp"
#include "plan/passes.hpp"

namespace zt::planner {
namespace {

/// The passes put each Wait as late as it can be. Without overlap, it moves up to its transfer's start.
Program line_up(ProgramDraft& draft, bool overlap) {
  Program program{.transfers = draft.transfers};
  const auto append = [&](std::vector<Instruction> instructions) {
    for (Instruction& instruction : instructions) {
      if (!overlap && std::holds_alternative<Wait>(instruction)) continue;
      const TransferId started = started_transfer(instruction);
      program.instructions.push_back(std::move(instruction));
      if (!overlap && started) program.instructions.emplace_back(Wait{started});
    }
  };
  for (std::size_t k = 0; k < draft.gaps.size(); ++k) {
    for (std::vector<Instruction>& turn : draft.gaps[k]) append(std::move(turn));
    if (k < draft.computes.size()) program.instructions.emplace_back(std::move(draft.computes[k].compute));
  }
  append(std::move(draft.ending));
  return program;
}

void add_releases(Program& program, const Lifetimes& lifetimes) {
  std::vector<BufferId> dying = lifetimes.ids();
  std::erase_if(dying, [&](BufferId id) { return lifetimes[id].empty(); });
  std::ranges::stable_sort(dying, {}, [&](BufferId id) { return lifetimes[id].end; });

  std::vector<Instruction> instructions;
  instructions.reserve(program.instructions.size() + dying.size());
  auto next = dying.begin();
  std::int64_t done = 0;
  for (Instruction& instruction : program.instructions) {
    instructions.push_back(std::move(instruction));
    ++done;
    for (; next != dying.end() && lifetimes[*next].end == done; ++next) instructions.emplace_back(Release{*next});
  }
  program.instructions = std::move(instructions);
}

/// Spells out the transfers within each phase, and the spans between them.
void expand_phases(const Inputs& inputs, Program& program) {
  for (Instruction& instruction : std::exchange(program.instructions, {})) {
    program.instructions.push_back(std::move(instruction));
    const auto* compute = std::get_if<Compute>(&program.instructions.back());
    if (compute == nullptr) continue;
    const PerRegion<BufferId> buffers = compute->regions;
    Resume next{compute->unit, compute->phase, compute->micro_batch};
    for (const auto& [kind, axes, dtype, from, into] : inputs.profile(next.unit, next.phase).redistributions) {
      const TransferId transfer(program.transfers++);
      program.instructions.emplace_back(Redistribute{
          kind, axes, dtype, {buffers[from.region], from.bytes}, {buffers[into.region], into.bytes}, transfer});
      program.instructions.emplace_back(Wait{transfer});
      program.instructions.emplace_back(next);
      ++next.span;
    }
  }
}

}  // namespace

Program assemble(const Inputs& inputs, ProgramDraft& draft) {
  Program program = line_up(draft, inputs.config.zero.overlap_comm);
  const Lifetimes lifetimes = find_lifetimes(draft.stage, program);
  for (const Tier tier : {Tier::device, Tier::host}) place_in_arena(draft.stage, tier, draft.rings, lifetimes);
  add_releases(program, lifetimes);
  expand_phases(inputs, program);
  return program;
}

}  // namespace zt::planner
