#pragma once

// Schedules order compute, and nothing else.

#include <vector>

#include "plan/inputs.hpp"
#include "plan/plan.hpp"

namespace zt::planner {

struct TimedCompute {
  Compute compute;  ///< The passes fill in its memory.
  double start = 0;
  double end = 0;  ///< Always later than the start.
};

/// When everything would run if transfers were free.
struct Timetable {
  std::vector<TimedTask> tasks;                   ///< In order of start.
  std::vector<std::vector<TimedCompute>> stages;  ///< Each in program order.
};

Timetable schedule_training(const Inputs& inputs);
Timetable schedule_evaluation(const Inputs& inputs);

}  // namespace zt::planner
