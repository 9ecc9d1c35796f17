#pragma once

// Questions that tests ask of a plan, answered from its instructions alone.

#include <algorithm>
#include <cstdint>
#include <set>
#include <variant>
#include <vector>

#include "plan/plan.hpp"
#include "plan/predict.hpp"
#include "plan/verify/verify.hpp"
#include "support/error.hpp"
#include "tests/plan/synthetic.hpp"

namespace zt::synthetic {

inline Plan verified_plan(const Config& config, const ModelProfile& model, int world_size) {
  Plan plan = make_plan(config, model, world_size);
  if (const auto violation = find_violation(plan, model)) throw RunError("{}", violation->message);
  return plan;
}

/// Sorts of instruction, finer than their types.
template <class Kind>
bool is(const Instruction& instruction) {
  return std::holds_alternative<Kind>(instruction);
}
inline bool is_gather(const Instruction& instruction) {
  return is<Collective>(instruction) && std::get<Collective>(instruction).kind == Collective::Kind::all_gather;
}
inline bool is_reduction(const Instruction& instruction) {
  return is<Collective>(instruction) && !is_gather(instruction);
}
template <Axis Along>
bool is_sum_along(const Instruction& instruction) {
  return is_reduction(instruction) && std::get<Collective>(instruction).axes.has(Along);
}
using Sort = bool (*)(const Instruction&);

inline std::vector<int> positions(const Program& program, Sort sort) {
  std::vector<int> found;
  for (int at = 0; at < std::ssize(program.instructions); ++at) {
    if (sort(program.instructions[at])) found.push_back(at);
  }
  return found;
}

inline std::vector<Collective> collectives(const Program& program, Sort sort) {
  std::vector<Collective> found;
  for (const int at : positions(program, sort)) found.push_back(std::get<Collective>(program.instructions[at]));
  return found;
}

/// How many computes run between the start of such a collective and its Wait.
inline int overlapped(const Program& program, Sort sort) {
  std::set<TransferId> in_flight;
  int count = 0;
  for (const Instruction& instruction : program.instructions) {
    if (sort(instruction)) in_flight.insert(std::get<Collective>(instruction).transfer);
    if (const auto* wait = std::get_if<Wait>(&instruction)) in_flight.erase(wait->transfer);
    if (is<Compute>(instruction) && !in_flight.empty()) ++count;
  }
  return count;
}

inline std::vector<BufferId> buffers_written(const Instruction& instruction) {
  std::vector<BufferId> written;
  if (const auto* compute = std::get_if<Compute>(&instruction)) {
    for (const BufferId region : compute->regions) {
      if (region) written.push_back(region);
    }
    for (const GradientTarget& gradient : compute->gradients) written.push_back(gradient.into.buffer);
  } else if (const auto* exchange = std::get_if<Exchange>(&instruction)) {
    for (const Message& message : exchange->receives) written.push_back(message.buffer);
  } else if (const auto* collective = std::get_if<Collective>(&instruction)) {
    written.push_back(collective->data.buffer);
  } else if (const auto* copy = std::get_if<Copy>(&instruction)) {
    written.push_back(copy->into.buffer);
  }
  return written;
}

/// The largest sum of `weight_of(buffer)` over the transient buffers that live at once.
template <class Weight>
std::int64_t most_alive(const StagePlan& stage, const Program& program, Weight weight_of) {
  std::vector<bool> born(stage.buffers.size());
  std::int64_t alive = 0;
  std::int64_t most = 0;
  for (const Instruction& instruction : program.instructions) {
    for (const BufferId id : buffers_written(instruction)) {
      if (stage.buffers[id].lifetime != Lifetime::transient || born[id.value]) continue;
      born[id.value] = true;
      alive += weight_of(stage.buffers[id]);
    }
    most = std::max(most, alive);
    if (const auto* release = std::get_if<Release>(&instruction)) alive -= weight_of(stage.buffers[release->buffer]);
  }
  return most;
}

inline std::int64_t largest_peak(const Config& config, const ModelProfile& model, int world_size) {
  std::int64_t peak = 0;
  for (const RankPrediction& rank : predict(verified_plan(config, model, world_size), config, model, false).ranks) {
    peak = std::max(peak, rank.peak_tensor_bytes);
  }
  return peak;
}

}  // namespace zt::synthetic
