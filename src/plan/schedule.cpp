#include "plan/schedule.hpp"

#include <algorithm>
#include <optional>

#include "support/error.hpp"

namespace zt::planner {
namespace {

struct Task {
  int chunk = 0;
  int micro_batch = 0;
  Phase phase = Phase::forward;
};
using Order = std::vector<Task>;

int chunks_per_stage(const Inputs& inputs) { return static_cast<int>(inputs.chunks.size()) / inputs.mesh.stages(); }

/// Micro-batches go through a stage's chunks in rounds. A round of fewer than there are stages would leave stages
/// idle while it comes round again, so a remainder is shared out among the first rounds.
std::vector<int> round_sizes(const Inputs& inputs) {
  const int rounds = std::max(1, inputs.micro_batches() / inputs.mesh.stages());
  std::vector<int> sizes(rounds, inputs.micro_batches() / rounds);
  for (int round = 0; round < inputs.micro_batches() % rounds; ++round) ++sizes[round];
  return sizes;
}

/// A stage's tasks of one phase, in order.
Order tasks_of(const Inputs& inputs, int stage, Phase phase) {
  const int chunks = chunks_per_stage(inputs);
  Order order;
  int first = 0;
  for (const int size : round_sizes(inputs)) {
    for (int turn = 0; turn < chunks; ++turn) {
      const int chunk = ((phase == Phase::backward ? chunks - 1 - turn : turn) * inputs.mesh.stages()) + stage;
      for (int i = 0; i < size; ++i) order.push_back({chunk, first + i, phase});
    }
    first += size;
  }
  return order;
}

/// How many forward tasks a stage runs before it alternates between forward and backward.
int warm_up_tasks(const Inputs& inputs, int stage) {
  const int later_stages = inputs.mesh.stages() - 1 - stage;
  if (inputs.mesh.stages() == 1) return 0;
  if (inputs.config.pipeline.schedule == Schedule::gpipe) return inputs.micro_batches();
  if (chunks_per_stage(inputs) == 1) return later_stages;
  return (2 * later_stages) + ((chunks_per_stage(inputs) - 1) * round_sizes(inputs).front());
}

/// By how many micro-batches weight gradients trail input gradients. In ZB-H1 a stage puts off one for each
/// activation that it holds fewer than the first stage, so no stage holds more than the first does under 1F1B.
int weights_delay(const Inputs& inputs, int stage) {
  return inputs.config.pipeline.schedule == Schedule::zero_bubble ? stage : 0;
}

Order training_order(const Inputs& inputs, int stage) {
  const Order forward = tasks_of(inputs, stage, Phase::forward);
  const Order backward = tasks_of(inputs, stage, Phase::backward);
  const int count = static_cast<int>(forward.size());
  const int ahead = std::min(count, warm_up_tasks(inputs, stage));
  const int delay = weights_delay(inputs, stage);
  Order order(forward.begin(), forward.begin() + ahead);
  for (int i = 0; i < count + delay; ++i) {
    if (i + ahead < count) order.push_back(forward[i + ahead]);
    if (i < count) order.push_back(backward[i]);
    if (delay > 0 && i >= delay) {
      order.push_back({backward[i - delay].chunk, backward[i - delay].micro_batch, Phase::backward_weights});
    }
  }
  return order;
}

/// The phases of units that a task stands for. It has none where a frozen prefix needs no backward pass.
std::vector<Compute> computes_of(const Inputs& inputs, const Task& task) {
  Chunk units = inputs.chunks[task.chunk];
  if (task.phase == Phase::backward || task.phase == Phase::backward_weights) std::ranges::reverse(units);
  const bool with_weights =
      task.phase == Phase::backward && weights_delay(inputs, task.chunk % inputs.mesh.stages()) == 0;
  std::vector<Compute> computes;
  const auto add = [&](UnitId unit, Phase phase) {
    if (inputs.profile(unit, phase).runs)
      computes.push_back({.unit = unit, .phase = phase, .micro_batch = task.micro_batch});
  };
  for (const UnitId unit : units) {
    add(unit, task.phase);
    if (with_weights) add(unit, Phase::backward_weights);
  }
  return computes;
}

/// Runs each stage's tasks in their order, each as soon as its input is there. A task without computes still
/// waits for its turn, which keeps a frozen stage from running ahead and piling up its output on the next.
class Simulation {
 public:
  explicit Simulation(const Inputs& inputs) : inputs_(inputs), ends_(inputs.chunks.size() * inputs.micro_batches()) {
    table_.stages.resize(inputs.mesh.stages());
    for (const UnitProfile& unit : inputs.model.units) {
      for (const PhaseProfile& phase : unit.phases) least_cost_ = std::max(least_cost_, phase.flops * 1e-6);
    }
  }

  Timetable run(const std::vector<Order>& orders) && {
    std::vector<std::size_t> done(orders.size());
    std::vector<double> clocks(orders.size());
    for (bool moved = true; moved;) {
      moved = false;
      for (std::size_t stage = 0; stage < orders.size(); ++stage) {
        for (; done[stage] < orders[stage].size(); ++done[stage], moved = true) {
          const Task& task = orders[stage][done[stage]];
          const std::optional<double> ready = input_time(task);
          if (!ready) break;
          clocks[stage] = run_task(task, std::max(clocks[stage], *ready));
        }
      }
    }
    for (std::size_t stage = 0; stage < orders.size(); ++stage) {
      expect(done[stage] == orders[stage].size(), "a schedule runs to its end");
    }
    std::ranges::stable_sort(table_.tasks, {}, &TimedTask::start);
    return std::move(table_);
  }

 private:
  std::optional<double>& end_of(int chunk, int micro_batch, Phase phase) {
    return ends_[(static_cast<std::size_t>(chunk) * inputs_.micro_batches()) + micro_batch][phase];
  }

  std::optional<double> input_time(const Task& task) {
    if (task.phase == Phase::backward_weights) return end_of(task.chunk, task.micro_batch, Phase::backward);
    if (task.phase != Phase::backward)
      return task.chunk == 0 ? 0.0 : end_of(task.chunk - 1, task.micro_batch, task.phase);
    if (task.chunk + 1 == std::ssize(inputs_.chunks)) return end_of(task.chunk, task.micro_batch, Phase::forward);
    return end_of(task.chunk + 1, task.micro_batch, Phase::backward);
  }

  /// Evaluation has no backward pass to hold a fast stage back, so its stages are timed as if in lockstep.
  [[nodiscard]] double cost_of(const Task& task, const Compute& compute) const {
    if (task.phase == Phase::evaluate) return 1.0 / static_cast<double>(inputs_.chunks[task.chunk].size());
    return std::max(least_cost_, inputs_.profile(compute.unit, compute.phase).flops);
  }

  double run_task(const Task& task, double start) {
    const int stage = task.chunk % inputs_.mesh.stages();
    double now = start;
    for (Compute& compute : computes_of(inputs_, task)) {
      const double end = now + cost_of(task, compute);
      table_.stages[stage].push_back({std::move(compute), now, end});
      now = end;
    }
    if (now > start) table_.tasks.push_back({stage, task.chunk, task.micro_batch, task.phase, start, now});
    end_of(task.chunk, task.micro_batch, task.phase) = now;
    return now;
  }

  const Inputs& inputs_;
  std::vector<PerPhase<std::optional<double>>> ends_;
  double least_cost_ = 1e-3;  ///< Even a lookup takes time, so that an effect is always later than its cause.
  Timetable table_;
};

}  // namespace

Timetable schedule_training(const Inputs& inputs) {
  std::vector<Order> orders(inputs.mesh.stages());
  for (int stage = 0; stage < inputs.mesh.stages(); ++stage) orders[stage] = training_order(inputs, stage);
  return Simulation(inputs).run(orders);
}

Timetable schedule_evaluation(const Inputs& inputs) {
  std::vector<Order> orders(inputs.mesh.stages());
  for (int stage = 0; stage < inputs.mesh.stages(); ++stage) orders[stage] = tasks_of(inputs, stage, Phase::evaluate);
  return Simulation(inputs).run(orders);
}

}  // namespace zt::planner
