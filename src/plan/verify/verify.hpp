#pragma once

// Proves a plan before it runs. It shares no logic with the passes that made the plan: it reads the instructions
// as the executor would, and tracks what each piece of memory holds.

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "graph/compile.hpp"
#include "plan/plan.hpp"

namespace zt {

enum class Rule : std::uint8_t {
  layout,       ///< Every element has one place and one owner, and counts once in the norm.
  gradients,    ///< Each use's gradient, for each micro-batch, reaches its owner exactly once before the update.
  sums,         ///< Each gradient is summed once over each axis along which ranks have terms of it, and over no other.
  weights,      ///< No parameter is read unless it is gathered and current.
  buffers,      ///< No buffer is touched while a transfer on it is in flight, or outside its life.
  activations,  ///< Each phase runs once for each micro-batch, on the values that it should see.
  order,        ///< Collectives agree and sends meet their receives, even one at a time and blocking.
  nodes,        ///< A unit's nodes fit their ops, read only what was computed, and touch only what its profile says.
  placement,    ///< A value stays where it was put until its last read, and shares memory only as its ops allow.
};

struct Violation {
  Rule rule = Rule::layout;
  int rank = 0;
  int instruction = -1;  ///< Its index in the rank's program; -1 for the layout.
  std::string message;   ///< Names the rank, the instruction and the rule.
};

std::optional<Violation> find_violation(const Plan& plan, const ModelProfile& model);

/// Checks Rule::order alone, for programs that are given rank by rank. Ranks that share a program cost nothing more.
std::optional<Violation> find_order_violation(const Plan& plan, const ModelProfile& model,
                                              std::span<const Program* const> program_of_rank);

/// Checks Rule::nodes and Rule::placement, on which the profile rests.
std::optional<Violation> find_unit_violation(const CompiledModel& model);

/// Throws RunError on a violation of any rule.
void verify(const Plan& plan, const CompiledModel& model);

}  // namespace zt
