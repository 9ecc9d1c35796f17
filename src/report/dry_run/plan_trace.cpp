// Runs the stages' programs against clocks alone, to show what overlaps and who waits for whom.

#include <algorithm>
#include <map>
#include <optional>

#include "plan/matrices.hpp"
#include "report/dry_run/trace.hpp"
#include "support/error.hpp"

namespace zt {
namespace {

struct Speeds {
  double flops_per_us = 0;
  double wire_bytes_per_us = 0;
  double memory_bytes_per_us = 0;
};

constexpr Speeds nominal_cpu{.flops_per_us = 3e4, .wire_bytes_per_us = 1e3, .memory_bytes_per_us = 1e4};
constexpr Speeds nominal_gpu{.flops_per_us = 4e8, .wire_bytes_per_us = 5e4, .memory_bytes_per_us = 2e6};

/// A pipeline message, by its sender and its number among those that the sender has for this stage.
struct Expected {
  int peer = 0;
  std::size_t number = 0;
};

struct InFlight {
  TraceEvent event;
  std::vector<Expected> receives;
};

struct StageClock {
  std::size_t next = 0;  ///< The instruction to run.
  double now_us = 0;
  double wire_free_us = 0;
  std::optional<double> agreeing_since_us;
  std::map<TransferId, InFlight> transfers;
  std::map<int, std::vector<double>> arrivals_us;  ///< By sender.
  std::map<int, std::size_t> receives_posted;      ///< By sender.
  std::vector<TraceEvent> events;
};

/// Each call operator runs one instruction of the current stage, or returns false if it must wait for another stage.
class Simulator {
 public:
  Simulator(const Plan& plan, const ModelProfile& model, Speeds speeds)
      : plan_(plan), model_(model), speeds_(speeds), clocks_(plan.stages.size()) {}

  std::vector<StageClock> run() {
    for (bool moved = true; moved;) {
      moved = false;
      for (stage_ = 0; stage_ < std::ssize(clocks_); ++stage_) {
        const std::vector<Instruction>& program = stage().train.instructions;
        for (; clock().next < program.size() && std::visit(*this, program[clock().next]); ++clock().next) moved = true;
      }
    }
    return std::move(clocks_);
  }

  bool operator()(const Compute& compute) {
    return (*this)(Resume{.unit = compute.unit, .phase = compute.phase, .span = 0});
  }
  bool operator()(const Resume& resume) {
    return work(model_.units[resume.unit].phases[resume.phase].flops_of(resume.span) / speeds_.flops_per_us);
  }
  bool operator()(const Redistribute& transfer) {
    const std::int64_t bytes = std::max(transfer.from.bytes.size(), transfer.into.bytes.size());
    return start(transfer.transfer, bytes - (bytes / plan_.mesh.size(transfer.axes)));
  }
  bool operator()(const Collective& collective) {
    const int passes = collective.kind == Collective::Kind::all_reduce ? 2 : 1;
    const std::int64_t bytes = bytes_in(collective.bucket, collective.data);
    return start(collective.transfer, passes * (bytes - (bytes / plan_.mesh.size(collective.axes))));
  }
  bool operator()(const Copy& copy) {
    const Buffer& from = stage().buffers[copy.from.buffer];
    const std::int64_t bytes = copy.bucket ? bytes_in(copy.bucket, copy.from) : from.elements * size_of(from.dtype);
    return copy.transfer ? start(copy.transfer, bytes) : touch(bytes);
  }
  bool operator()(const Momentum& momentum) { return (*this)(Update{momentum.bucket}); }
  bool operator()(const Orthogonalise& batch) {
    double flops = 0;
    for (const WholeMatrix& matrix : batch.matrices) {
      if (matrix.owner == batch.matrices.front().owner)
        flops += MatrixPlaces(matrix, model_.parameters, stage().layout, plan_.mesh).flops();
    }
    return work(flops / speeds_.flops_per_us);
  }
  bool operator()(const Update& update) {
    constexpr int arrays_read_and_written = 7;
    return touch(arrays_read_and_written * stage().layout.buckets[update.bucket].part(0).size() * size_of(DType::f32));
  }
  bool operator()(const Release&) const { return true; }

  bool operator()(const Exchange& exchange) {
    InFlight flight{event("transfers", 0)};
    for (const Message& message : exchange.sends) {
      const Buffer& buffer = stage().buffers[message.buffer];
      flight.event.duration_us +=
          static_cast<double>(buffer.elements * size_of(buffer.dtype)) / speeds_.wire_bytes_per_us;
      clocks_.at(message.peer_stage).arrivals_us[stage_].push_back(clock().now_us + flight.event.duration_us);
    }
    for (const Message& message : exchange.receives) {
      flight.receives.push_back({message.peer_stage, clock().receives_posted[message.peer_stage]++});
    }
    clock().transfers[exchange.transfer] = std::move(flight);
    return true;
  }

  bool operator()(const Wait& wait) {
    InFlight& flight = clock().transfers.at(wait.transfer);
    double end_us = flight.event.start_us + flight.event.duration_us;
    for (const Expected& expected : flight.receives) {
      const std::vector<double>& arrivals = clock().arrivals_us[expected.peer];
      if (expected.number >= arrivals.size()) return false;
      end_us = std::max(end_us, arrivals[expected.number]);
    }
    flight.event.duration_us = end_us - flight.event.start_us;
    clock().events.push_back(flight.event);
    return end_us <= clock().now_us || work(end_us - clock().now_us, "wait for " + flight.event.name);
  }

  bool operator()(const Agree&) {
    clock().agreeing_since_us = clock().now_us;
    double last_us = 0;
    for (const StageClock& other : clocks_) {
      if (!other.agreeing_since_us) return false;
      last_us = std::max(last_us, *other.agreeing_since_us);
    }
    return work(last_us - clock().now_us);
  }

 private:
  [[nodiscard]] const StagePlan& stage() const { return plan_.stages.at(stage_); }
  StageClock& clock() { return clocks_.at(stage_); }

  /// Of the current instruction. As in a measured trace, the category is the first word of its description.
  TraceEvent event(const char* lane, double duration_us) {
    const std::string name = describe(stage().train.instructions[clock().next], stage(), model_);
    return {name, name.substr(0, name.find(' ')), 0, lane, clock().now_us, duration_us};
  }
  bool work(double duration_us, const std::string& other_name = {}) {
    TraceEvent& added = clock().events.emplace_back(event("compute", duration_us));
    if (!other_name.empty()) added.name = other_name;
    clock().now_us += duration_us;
    return true;
  }
  bool touch(std::int64_t bytes) { return work(static_cast<double>(bytes) / speeds_.memory_bytes_per_us); }
  /// Collectives queue for one wire.
  bool start(TransferId transfer, std::int64_t bytes) {
    TraceEvent started = event("transfers", static_cast<double>(bytes) / speeds_.wire_bytes_per_us);
    started.start_us = std::max(started.start_us, clock().wire_free_us);
    clock().wire_free_us = started.start_us + started.duration_us;
    clock().transfers[transfer] = {std::move(started)};
    return true;
  }

  [[nodiscard]] std::int64_t bytes_in(BucketId bucket, const BucketView& view) const {
    return stage().range_of(bucket, view, plan_.mesh, 0).size() * size_of(stage().buffers[view.buffer].dtype);
  }

  const Plan& plan_;
  const ModelProfile& model_;
  Speeds speeds_;
  std::vector<StageClock> clocks_;
  int stage_ = 0;
};

}  // namespace

std::vector<TraceEvent> trace_of_plan(const Plan& plan, const ModelProfile& model, bool cuda) {
  constexpr int most_ranks_shown = 16;
  const int replicas = plan.mesh.world_size() <= most_ranks_shown ? plan.mesh.stage_ranks() : 1;
  const std::vector<StageClock> clocks = Simulator(plan, model, cuda ? nominal_gpu : nominal_cpu).run();
  std::vector<TraceEvent> events;
  for (int stage = 0; stage < plan.mesh.stages(); ++stage) {
    expect(clocks[stage].next == plan.stages[stage].train.instructions.size(), "a verified plan runs to its end");
    for (int replica = 0; replica < replicas; ++replica) {
      for (const TraceEvent& event : clocks[stage].events)
        events.emplace_back(event).rank = plan.mesh.first_rank_of(stage) + replica;
    }
  }
  return events;
}

}  // namespace zt
