#pragma once

// The verifier's parts. Each throws Broken at the first fault.

#include <exception>
#include <map>
#include <vector>

#include "plan/verify/verify.hpp"

namespace zt::verifier {

struct Broken : std::exception {
  explicit Broken(Violation found) : violation(std::move(found)) {}
  Violation violation;
};

[[noreturn]] void fail(Rule rule, int rank, int instruction, std::string_view place, std::string_view detail);

/// A place in a rank's program, to blame.
struct Site {
  const ModelProfile* model = nullptr;
  const StagePlan* stage = nullptr;
  const Program* program = nullptr;
  int rank = 0;
  int instruction = -1;  ///< One past the last stands for the program's end.

  [[noreturn]] void fail(Rule rule, std::string_view detail) const;
  void require(bool holds, Rule rule, std::string_view detail) const {
    if (!holds) fail(rule, detail);
  }
};

/// What an activation buffer holds: one of a unit's own regions, or an edge's value or gradient.
struct RegionValue {
  Region region = Region::scratch;  ///< For an edge, input or input_gradient.
  UnitId unit;
  EdgeId edge;
  int micro_batch = 0;

  bool operator==(const RegionValue&) const = default;
};

/// A message that a stage has received: its peer, and its number among that peer's.
using Arrival = std::pair<int, std::size_t>;

/// A message as one end sees it: what was sent, or what its first reader took it for.
struct Posted {
  Site site;
  std::int64_t bytes = 0;
  std::optional<RegionValue> value;
  std::optional<Arrival> passes_on;  ///< Of a send: it repeats that message, unread.
  bool passed_on = false;            ///< Of a receive.
};

/// One stage's messages, by peer stage, in the order issued.
struct Traffic {
  std::map<int, std::vector<Posted>> sent;
  std::map<int, std::vector<Posted>> received;
};

void check_layouts(const Plan& plan, const ModelProfile& model);
/// Interprets one of a stage's programs.
Traffic check_program(const Plan& plan, const ModelProfile& model, int stage, Program StagePlan::* which);
void check_unit(const CompiledModel& model, UnitId unit);
void check_order(const Plan& plan, const ModelProfile& model, std::span<const Program* const> program_of_rank);

}  // namespace zt::verifier
