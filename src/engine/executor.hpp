#pragma once

#include <functional>
#include <vector>

#include "comm/communicator.hpp"
#include "engine/batches.hpp"
#include "engine/rank_state.hpp"
#include "engine/unit_runner.hpp"

namespace zt {

/// Called before each instruction with its index, and at the end with the program's length.
using Observer = std::function<void(const Program& program, int index)>;

/// The parts of a program's run that depend on the step.
struct StepActions {
  double* loss_sum = nullptr;  ///< On the device.
  std::function<void()> agree;
  std::function<void(const Momentum&)> momentum;
  std::function<void(const Orthogonalise&)> orthogonalise;
  std::function<void(const Update&)> update;
  NextToken sampling;
  double* balance_sums = nullptr;
  double* reward_sums = nullptr;
};

/// Runs programs, one instruction after another. It decides nothing: the plan has.
class Executor {
 public:
  struct Parts {
    const Plan& plan;
    const ModelProfile& model;
    const RankState& state;
    Batches& batches;
    UnitRunner& runner;
    Device& device;
    Communicator* communicator = nullptr;  ///< A world of one needs none.
    bool replays = false;                  ///< Whether units run through Device::replay.
  };

  explicit Executor(const Parts& parts);

  void run(const Program& program, const StepActions& actions, const Observer& observer);

 private:
  void execute(const Compute& compute);
  void execute(const Resume& resume);
  void execute(const Redistribute& transfer);
  void execute(const Collective& collective);
  void execute(const Copy& copy);
  void execute(const Exchange& exchange);
  void execute(const Wait& wait);
  void execute(const Release& /*release*/) {}
  void execute(const Agree& /*agree*/) { actions_->agree(); }
  void execute(const Update& update) { actions_->update(update); }
  void execute(const Momentum& momentum) { actions_->momentum(momentum); }
  void execute(const Orthogonalise& batch) { actions_->orthogonalise(batch); }

  void run_span();
  [[nodiscard]] Elements parameter_in(ParamId parameter, BufferId group) const;

  Parts parts_;
  const Layout& layout_;
  const StepActions* actions_ = nullptr;
  Table<ParamId, Range> places_;  ///< Each parameter's range in its group.
  Table<ParamId, ParameterMemory> parameters_;
  Table<TransferId, std::variant<Ticket, MoveId>> tickets_;
  // Kept between instructions, so that a steady step allocates nothing.
  UnitCall call_;
  std::vector<std::uintptr_t> replay_key_;
  std::vector<std::int64_t> equal_bounds_;
  std::vector<Parcel> sends_, receives_;
};

/// The teams that a rank of the plan communicates in.
Teams teams_of(const Plan& plan, int rank);
Team team_of(const Plan& plan, Axes axes);

}  // namespace zt
