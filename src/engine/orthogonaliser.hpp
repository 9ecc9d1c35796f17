#pragma once

#include <map>
#include <vector>

#include "comm/communicator.hpp"
#include "engine/rank_state.hpp"
#include "plan/matrices.hpp"

namespace zt {

/// Carries out a rank's part of each Orthogonalise.
class Orthogonaliser {
 public:
  struct Parts {
    const Plan& plan;
    const Parameters& parameters;
    const RankState& memory;
    Device& device;
    Communicator& communicator;
    double least_norm = 0;
  };

  explicit Orthogonaliser(const Parts& parts) : parts_(parts) {}

  void run(const Orthogonalise& batch);

 private:
  /// What travels at one time. Between two ranks, both list it in the order of the batch's matrices.
  struct Round {
    std::vector<std::pair<Located, Parcel>>
        held;                       ///< In the gradient's place, and in the batch's `pieces`; with the owner.
    std::vector<Parcel> assembled;  ///< Of this rank's own matrices, with the holder.
  };
  struct Route {
    Round to_owners;
    /// In round n, a rank gets what the nth of its copies counts, so that no round needs more room than the first.
    std::vector<Round> back;
    std::vector<std::pair<MatrixPlaces, Elements>> own;
  };

  [[nodiscard]] Route find_route(const Orthogonalise& batch) const;
  void move_held(const Round& round, bool to_owners) const;
  void exchange(Axes axes, const Round& round, bool to_owners) const;
  void iterate(const MatrixPlaces& matrix, Elements assembled, Elements work) const;

  Parts parts_;
  std::map<const Orthogonalise*, Route> routes_;
};

}  // namespace zt
