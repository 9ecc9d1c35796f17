#pragma once

// All the layouts that a job could have, each with its sketch.

#include <functional>
#include <map>
#include <tuple>

#include "report/layouts/sketch.hpp"

namespace zt::layouts {

/// A candidate that has a chance to fit.
struct Sketched {
  Candidate candidate;
  double seconds = 0;
  std::int64_t device_bytes = 0;
  double instructions = 0;
};

/// What has to be compiled and cannot be is an InputError.
class Space {
 public:
  Space(const LayoutQuestion& question, std::function<void(const Sketched&)> receive);

  /// The values of [parallel] that suit the model. A tensor group stays within a node, unless the config says
  /// otherwise.
  [[nodiscard]] std::vector<RowRanks> row_splits() const;
  /// No layout with one of those is quicker than this.
  double least_seconds(const RowRanks& parallel);
  /// Hands each to `receive`.
  void sketch_all_with(const RowRanks& parallel);
  Sketch sketch_of(const Candidate& candidate);
  /// For when nothing has fitted. From now on those have a chance that are sketched somewhat too large, and a CPU
  /// offloads too, which saves it little.
  void widen();

  /// Of all that have been sketched, with a chance or without.
  [[nodiscard]] std::optional<std::int64_t> least_device_bytes() const { return least_bytes_; }
  [[nodiscard]] std::size_t units_compiled() const { return outlines_.size() * sample_.units.size(); }

 private:
  void sketch_shardings(Candidate candidate, int data_ranks);
  void sketch_batches(Candidate candidate, const StateTeams& teams, std::int64_t rows);
  void sketch_offloadings(Candidate candidate, const StateTeams& teams);
  /// Of the ZeRO stages that come to the same, the config's own, or else the highest.
  [[nodiscard]] int stage_to_name(Candidate candidate) const;
  const Outline& compiled_outline(const Candidate& of);
  Outline outline_at_size(Candidate candidate);

  LayoutQuestion question_;  ///< As the sketches see it.
  const Config& config_;
  std::function<void(const Sketched&)> receive_;
  Model sample_;
  Candidate own_;
  Speeds speeds_;
  int per_node_;
  bool offloads_;
  std::map<std::tuple<int, int, int, CheckpointingMode, bool, std::int64_t>, Outline> outlines_;
  std::optional<std::int64_t> least_bytes_;
};

ModelProfile profile_under(const LayoutQuestion& question, const Model& model, const Config& config);

}  // namespace zt::layouts
