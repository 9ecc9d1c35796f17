#pragma once

// A job has many thousands of layouts, and planning one can take a second. A sketch adds up what a layout cannot do
// without, in microseconds, so that the search knows which to plan first and which to leave. It errs on the hopeful
// side, and none of its figures reaches the user as a layout's.

#include <array>
#include <optional>

#include "plan/time/speeds.hpp"
#include "report/layouts/candidate.hpp"
#include "report/layouts/search.hpp"

namespace zt::layouts {

/// A unit on one rank, for one micro-batch.
struct UnitOutline {
  double seconds = 0;          ///< With the transfers that are awaited within it.
  double forward_seconds = 0;  ///< A part of that.
  double held_bytes = 0;       ///< From forward to backward.
  double deferred_bytes = 0;   ///< From there to the weights' gradients.
  double passing_bytes = 0;
  /// Elements of the dense parameters, and of those that the expert ranks share out.
  std::array<double, 2> trainable{}, frozen{};
};

/// A compiled model, as if its blocks were alike.
struct Outline {
  UnitOutline embedding, block, head;
  UnitOutline untied_head;  ///< Without what the embedding has too.
  int blocks = 0;
  double edge_bytes = 0;
  double instructions = 0;  ///< That a micro-batch takes.
};

/// `model` may have only some of the `blocks`.
Outline outline_of(const ModelProfile& model, int blocks, const Speeds& speeds, const Mesh& mesh, int ranks_per_node);

/// For so many rows, from the outlines of one and of two.
Outline outline_for(std::int64_t rows, const Outline& one, const Outline& two);

/// The ranks that share out the state of dense parameters and of experts, and those that hold copies of it.
struct StateTeams {
  std::array<TeamShape, 2> owners;
  TeamShape copies;
  bool pipeline_crosses_nodes = false;
  std::int64_t nccl_groups = 0;
};

Mesh mesh_of(const Candidate& candidate, int world_size);
StateTeams teams_in(const Mesh& mesh, int ranks_per_node);

/// So much, and so much more for each block that a stage has.
struct ByBlocks {
  double fixed = 0;
  double each = 0;

  [[nodiscard]] double at(int blocks) const { return fixed + (each * blocks); }
};

class Sketch {
 public:
  Sketch(const LayoutQuestion& question, const Speeds& speeds, const Outline& outline, const StateTeams& teams,
         const Candidate& candidate);

  /// The blocks of each stage that make the quickest step within the limits, if there is room for all.
  [[nodiscard]] std::optional<std::vector<int>> deal() const;
  [[nodiscard]] bool has_room_for(const std::vector<int>& blocks) const;
  [[nodiscard]] double seconds(const std::vector<int>& blocks) const;
  /// What each stage would need if blocks could be cut to even that out.
  [[nodiscard]] double device_bytes() const;
  /// Takes the place of the sketch's own figure for a stage.
  void correct(int stage, int blocks, double device_bytes);

 private:
  struct Stage {
    ByBlocks device_bytes, host_bytes;
    ByBlocks pace_seconds;  ///< For each micro-batch.
    ByBlocks once_seconds;
  };
  [[nodiscard]] int room_on(const Stage& stage) const;

  Candidate candidate_;
  int blocks_;
  double device_limit_, host_limit_;
  bool shares_memory_;  ///< The device is the host.
  double message_seconds_;
  std::vector<Stage> stages_;
};

}  // namespace zt::layouts
