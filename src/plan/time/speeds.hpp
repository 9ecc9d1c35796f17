#pragma once

// How long one rank takes for each kind of work.

#include <span>

#include "config/config.hpp"
#include "config/hardware.hpp"
#include "graph/profile.hpp"
#include "plan/mesh.hpp"

namespace zt {

/// How the ranks of a team lie on the nodes.
struct TeamShape {
  int ranks = 1;
  int on_node = 1;
};

TeamShape shape_of(const Mesh& mesh, Axes axes, int rank, int ranks_per_node);

/// What the optimizer touches for each element, and where.
struct UpdateKind {
  Tier state_in = Tier::device;
  Tier weights_in = Tier::device;
  double state_bytes = 0;  ///< Its master weight and its moments.
  double other_bytes = 0;  ///< Its gradient and its weight.
};

class Speeds {
 public:
  /// `slowdown` is for a CPU with more busy threads than cores.
  Speeds(const Hardware& hardware, const Config& config, double slowdown = 1);

  [[nodiscard]] double compute(std::span<const Work> work) const;
  /// One pass over so much memory, which no cache holds.
  [[nodiscard]] double stream(double bytes, Tier tier = Tier::device) const;
  /// Between the device and the host, one way.
  [[nodiscard]] double move(double bytes) const;
  [[nodiscard]] double update(double elements, const UpdateKind& kind) const;

  /// A gather or a scatter of `bytes` in all.
  [[nodiscard]] double ring(TeamShape team, double bytes) const;
  [[nodiscard]] double all_reduce(TeamShape team, double bytes) const;
  /// Each rank shares out `bytes` among all.
  [[nodiscard]] double all_to_all(TeamShape team, double bytes) const;
  [[nodiscard]] double redistribute(Redistribution::Kind kind, TeamShape team, double bytes) const;
  [[nodiscard]] double message(bool crosses_nodes, double bytes) const;

  /// The share of a transfer's time that it takes from the compute beside it, and the same for a move.
  [[nodiscard]] double transfer_toll() const { return 1 - hardware_.efficiency.overlap; }
  [[nodiscard]] double move_toll() const { return hardware_.cuda ? copy_engine_toll : 1; }
  /// How many threads the node's ranks have for each of its cores; 0 on GPUs.
  [[nodiscard]] double threads_per_core() const { return threads_per_core_; }
  /// What MFU is a share of.
  [[nodiscard]] double peak_flops() const { return threads_ * product_flops_; }

 private:
  /// A GPU's copy engines take no multiprocessors, only some of its memory's time.
  static constexpr double copy_engine_toll = 0.03;

  [[nodiscard]] double flops_per_second(Arithmetic arithmetic) const;
  [[nodiscard]] double sending(const Link& link, double bytes) const;
  [[nodiscard]] double ring_sending(TeamShape team, double bytes) const;
  [[nodiscard]] double hops(double within, double between) const;

  const Hardware& hardware_;
  double slowdown_;
  double threads_ = 1;
  double threads_per_core_ = 0;
  double scale_ = 1;  ///< From the hardware's figures to this rank's.
  double product_flops_ = 0;
  bool narrow_ = false;
};

}  // namespace zt
