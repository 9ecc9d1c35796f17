// A stage has a clock for its compute, one for the wire and one for each way of the host's link. As in a real run, the
// wire takes one transfer at a time, in the order started, and a message travels once both of its ends have come to it.

#include "plan/time/simulator.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <optional>

#include "plan/matrices.hpp"
#include "plan/time/speeds.hpp"
#include "support/error.hpp"

namespace zt {
namespace {

struct Flight {
  const Instruction* instruction = nullptr;
  double start = 0;
  double seconds = 0;  ///< Once all who take part are there.
  std::optional<double> end;
  double peers_ready = 0;  ///< For this and all before it on the wire. To wait for that is to idle.
  bool announced = false;  ///< To the stages that it exchanges with.
};

/// When a stage's wire came to each of its sends to one peer, or each of its receives.
using Arrivals = std::vector<double>;

struct StageClock {
  std::size_t next = 0;  ///< The instruction to run.
  double now = 0;
  double wire_free = 0;
  double peers_ready = 0;
  std::array<double, 2> link_free{};  ///< To the device, and to the host.
  std::optional<double> agreeing_since;
  Table<TransferId, Flight> flights;
  std::deque<TransferId> queued;
  std::map<int, Arrivals> sends, receives;
  std::map<Axes, TeamShape> teams;
  std::vector<std::int64_t> largest_parts;  ///< By bucket.
  double compute_seconds = 0;
  double transfer_seconds = 0;
};

/// Each call operator runs one instruction of the current stage, or returns false if it must wait for another stage.
class Simulator {
 public:
  Simulator(const Plan& plan, const Config& config, const ModelProfile& model, const Speeds& speeds,
            const std::function<void(const Stretch&)>& observe)
      : plan_(plan), config_(config), model_(model), speeds_(speeds), observe_(observe), clocks_(plan.stages.size()) {
    for (const UnitProfile& unit : model.units) {
      PerPhase<std::vector<double>>& phases = span_seconds_.emplace_back();
      for (std::size_t phase = 0; phase < phase_count; ++phase) {
        for (const std::vector<Work>& span : unit.phases.at(phase).spans)
          phases.at(phase).push_back(speeds.compute(span));
      }
    }
    for (stage_ = 0; stage_ < std::ssize(clocks_); ++stage_) {
      clock().flights.resize(stage().train.transfers);
      for (const Bucket& bucket : stage().layout.buckets) clock().largest_parts.push_back(bucket.largest_part());
    }
  }

  StepTime run() {
    for (moved_ = true; std::exchange(moved_, false);) {
      for (stage_ = 0; stage_ < std::ssize(clocks_); ++stage_) {
        const std::vector<Instruction>& program = stage().train.instructions;
        for (; clock().next < program.size() && std::visit(*this, program[clock().next]); ++clock().next) moved_ = true;
      }
    }
    StepTime time;
    const auto stages = static_cast<double>(clocks_.size());
    for (stage_ = 0; stage_ < std::ssize(clocks_); ++stage_) {
      expect(clock().next == stage().train.instructions.size(), "a plan runs to its end");
      time.seconds = std::max(time.seconds, clock().now);
      time.compute_seconds += clock().compute_seconds / stages;
      time.transfer_seconds += clock().transfer_seconds / stages;
    }
    if (stages > 1) time.idle_seconds = std::max(0.0, time.seconds - time.compute_seconds - time.transfer_seconds);
    return time;
  }

  bool operator()(const Compute& compute) { return work(span_seconds_[compute.unit][compute.phase].front()); }
  bool operator()(const Resume& resume) { return work(span_seconds_[resume.unit][resume.phase].at(resume.span)); }
  bool operator()(const Release& /*release*/) const { return true; }

  bool operator()(const Redistribute& transfer) {
    const auto bytes = static_cast<double>(std::max(transfer.from.bytes.size(), transfer.into.bytes.size()));
    return queue(transfer.transfer, speeds_.redistribute(transfer.kind, team(transfer.axes), bytes));
  }

  bool operator()(const Collective& collective) {
    const TeamShape shape = team(collective.axes);
    const double bytes = bytes_in(collective.bucket, collective.data);
    if (collective.kind == Collective::Kind::all_reduce)
      return queue(collective.transfer, speeds_.all_reduce(shape, bytes));
    // With uneven parts, the owner of the largest sets the pace, and no rank sends more than the whole.
    const double as_if_even = bytes_in(collective.bucket, {collective.data.buffer, Extent::packed}) * shape.ranks;
    return queue(collective.transfer,
                 speeds_.ring(shape, std::min(as_if_even, bytes * shape.ranks / std::max(shape.ranks - 1, 1))));
  }

  bool operator()(const Exchange& exchange) {
    const auto seconds_for = [&](const std::vector<Message>& messages) {
      double seconds = 0;
      for (const auto& [buffer, peer] : messages) {
        const int per_node = config_.launch.nproc_per_node;
        seconds +=
            speeds_.message(plan_.mesh.first_rank_of(peer) / per_node != rank() / per_node, bytes_in({}, {buffer}));
      }
      return seconds;
    };
    return queue(exchange.transfer, std::max(seconds_for(exchange.sends), seconds_for(exchange.receives)));
  }

  bool operator()(const Copy& copy) {
    const double from = bytes_in(copy.bucket, copy.from);
    const double into = bytes_in(copy.bucket, copy.into);
    if (!copy.transfer) return work(speeds_.stream(from + ((copy.adds ? 2 : 1) * into)));
    const bool to_host = stage().buffers[copy.into.buffer].tier == Tier::host;
    const double seconds = speeds_.move((to_host ? into : from) * (copy.adds ? 2 : 1));
    double& free = clock().link_free.at(to_host ? 1 : 0);
    Flight& flight = launch(copy.transfer, seconds, speeds_.move_toll());
    flight.start = std::max(flight.start, free);
    land(flight, free = flight.start + seconds);
    return true;
  }

  bool operator()(const Wait& wait) {
    const Flight& flight = clock().flights[wait.transfer];
    while (!flight.end) {
      if (!advance_wire()) return false;
    }
    const double seconds = *flight.end - clock().now;
    if (seconds <= 0) return true;
    clock().transfer_seconds += *flight.end - std::max(clock().now, flight.peers_ready);
    pass(Stretch::Kind::wait, *flight.instruction, seconds);
    return true;
  }

  bool operator()(const Agree& /*agree*/) {
    if (!clock().agreeing_since) {
      double seconds = 0;
      for (const BucketId bucket : stage().layout.buckets.ids()) {
        const Group& group = stage().layout.group_of(bucket);
        if (!group.trainable) continue;
        const double bytes = bytes_in(bucket, {group.residents.gradients, Extent::packed});
        seconds += speeds_.stream(bytes / plan_.mesh.size(group.sharding.copies()), group.sharding.gradients_in());
      }
      clock().compute_seconds += seconds;
      clock().agreeing_since = clock().now + seconds;
      moved_ = true;
    }
    double last = 0;
    for (const StageClock& other : clocks_) {
      if (!other.agreeing_since) return false;
      last = std::max(last, *other.agreeing_since);
    }
    const double seconds = plan_.mesh.world_size() > 1 ? speeds_.all_reduce(team(world_axes), 0) : 0;
    clock().transfer_seconds += seconds;
    pass(Stretch::Kind::work, instruction(), last + seconds - clock().now);
    return true;
  }

  bool operator()(const Update& update) {
    const Group& group = stage().layout.group_of(update.bucket);
    const Residents& residents = group.residents;
    UpdateKind kind{group.sharding.state_in, group.sharding.weights_in, size_of(DType::f32),
                    width(residents.gradients)};
    if (residents.master) kind.other_bytes += width(residents.weights);
    if (!group.sharding.orthogonalised) {
      for (const BufferId moment : residents.optimizer) kind.state_bytes += width(moment);
    }
    return work(speeds_.update(owned(update.bucket), kind));
  }

  bool operator()(const Momentum& momentum) {
    const Group& group = stage().layout.group_of(momentum.bucket);
    const Tier tier = group.sharding.state_in;
    return work(speeds_.update(owned(momentum.bucket), {tier, tier, width(group.residents.optimizer.front()),
                                                        2 * width(group.residents.gradients)}));
  }

  /// The first matrix is the largest, so its owner has the most to do.
  bool operator()(const Orthogonalise& batch) {
    std::vector<Work> products;
    double bytes = 0;
    for (const WholeMatrix& matrix : batch.matrices) {
      if (matrix.owner != batch.matrices.front().owner) continue;
      const MatrixPlaces places(matrix, model_.parameters, stage().layout, plan_.mesh);
      const double whole = static_cast<double>(places.indices().size()) * width(batch.pieces);
      products.push_back(
          {Arithmetic::product, places.flops(), 8 * newton_schulz_steps * whole, 3 * newton_schulz_steps});
      bytes += whole;
    }
    const double travel = 2 * speeds_.all_to_all(team(batch.axes), bytes);
    clock().compute_seconds -= travel;
    clock().transfer_seconds += travel;
    return work(speeds_.compute(products) + travel);
  }

 private:
  [[nodiscard]] const StagePlan& stage() const { return plan_.stages[stage_]; }
  [[nodiscard]] int rank() const { return plan_.mesh.first_rank_of(stage_); }
  StageClock& clock() { return clocks_[stage_]; }
  const Instruction& instruction() { return stage().train.instructions[clock().next]; }

  TeamShape team(Axes axes) {
    const auto [place, is_new] = clock().teams.try_emplace(axes);
    if (is_new) place->second = shape_of(plan_.mesh, axes, rank(), config_.launch.nproc_per_node);
    return place->second;
  }

  [[nodiscard]] double width(BufferId buffer) const {
    return static_cast<double>(size_of(stage().buffers[buffer].dtype));
  }
  double owned(BucketId bucket) { return static_cast<double>(clock().largest_parts[bucket.value]); }
  /// Without a bucket, of the whole buffer.
  double bytes_in(BucketId bucket, const BucketView& view) {
    if (bucket && view.extent != Extent::whole) return owned(bucket) * width(view.buffer);
    const std::int64_t elements =
        bucket ? stage().layout.buckets[bucket].whole().size() : stage().buffers[view.buffer].elements;
    return static_cast<double>(elements) * width(view.buffer);
  }

  void pass(Stretch::Kind kind, const Instruction& cause, double seconds) {
    if (observe_) observe_({kind, stage_, &cause, clock().now, seconds});
    clock().now += seconds;
  }
  bool work(double seconds) {
    clock().compute_seconds += seconds;
    pass(Stretch::Kind::work, instruction(), seconds);
    return true;
  }

  Flight& launch(TransferId transfer, double seconds, double toll) {
    Flight& flight = clock().flights[transfer] = {&instruction(), clock().now, seconds};
    clock().now += toll * seconds;
    clock().transfer_seconds += toll * seconds;
    return flight;
  }
  void land(Flight& flight, double end) {
    flight.end = end;
    if (observe_) observe_({Stretch::Kind::transfer, stage_, flight.instruction, flight.start, end - flight.start});
  }
  bool queue(TransferId transfer, double seconds) {
    launch(transfer, seconds, speeds_.transfer_toll());
    clock().queued.push_back(transfer);
    while (advance_wire()) {
    }
    return true;
  }

  /// Ends the first transfer in the queue, if it can.
  bool advance_wire() {
    if (clock().queued.empty()) return false;
    Flight& flight = clock().flights[clock().queued.front()];
    flight.start = std::max(flight.start, clock().wire_free);
    const auto* exchange = std::get_if<Exchange>(flight.instruction);
    const std::optional<double> begin = exchange != nullptr ? meet(*exchange, flight) : flight.start;
    if (!begin) return false;
    if (*begin > flight.start) clock().peers_ready = *begin;
    flight.peers_ready = clock().peers_ready;
    land(flight, clock().wire_free = *begin + flight.seconds);
    clock().queued.pop_front();
    return moved_ = true;
  }

  /// When the last of its peers comes to an exchange, if all have.
  std::optional<double> meet(const Exchange& exchange, Flight& flight) {
    const auto for_each_end = [&](const auto& visit) {
      for (const Message& sent : exchange.sends)
        visit(clock().sends[sent.peer_stage], clocks_[sent.peer_stage].receives[stage_]);
      for (const Message& received : exchange.receives)
        visit(clock().receives[received.peer_stage], clocks_[received.peer_stage].sends[stage_]);
    };
    if (!std::exchange(flight.announced, true)) {
      for_each_end([&](Arrivals& own, const Arrivals& /*theirs*/) { own.push_back(flight.start); });
      moved_ = true;
    }
    std::optional<double> last = flight.start;
    for_each_end([&](const Arrivals& own, const Arrivals& theirs) {
      if (theirs.size() < own.size()) last.reset();
      if (last) last = std::max(*last, theirs[own.size() - 1]);
    });
    return last;
  }

  const Plan& plan_;
  const Config& config_;
  const ModelProfile& model_;
  const Speeds& speeds_;
  const std::function<void(const Stretch&)>& observe_;
  Table<UnitId, PerPhase<std::vector<double>>> span_seconds_;
  std::vector<StageClock> clocks_;
  int stage_ = 0;
  bool moved_ = false;
};

}  // namespace

StepTime simulate(const Plan& plan, const Config& config, const ModelProfile& model, const Hardware& hardware,
                  const std::function<void(const Stretch&)>& observe) {
  const Speeds alone(hardware, config);
  double slowdown = 1;
  if (alone.threads_per_core() > 1) {
    // A stage that idles leaves its core to the others.
    const StepTime time = Simulator(plan, config, model, alone, {}).run();
    slowdown = std::max(1.0, alone.threads_per_core() * (1 - (time.idle_seconds / time.seconds)));
  }
  StepTime time = Simulator(plan, config, model, Speeds(hardware, config, slowdown), observe).run();
  time.tokens_per_second = static_cast<double>(config.batch.global_size * config.data.sequence_length) / time.seconds;
  time.mfu = model_flops_per_step(plan, model) * std::max(alone.threads_per_core(), 1.0) /
             (time.seconds * alone.peak_flops() * plan.mesh.world_size());
  return time;
}

double model_flops_per_step(const Plan& plan, const ModelProfile& model) {
  double flops = 0;
  for (const UnitProfile& unit : model.units) {
    const double run = unit.phases[Phase::forward].flops + unit.phases[Phase::backward].flops +
                       unit.phases[Phase::backward_weights].flops;
    flops += std::min(run, 3 * unit.phases[Phase::evaluate].flops);
  }
  return flops * plan.micro_batches * plan.mesh.stage_ranks();
}

}  // namespace zt
