#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "config/config.hpp"
#include "graph/profile.hpp"
#include "plan/layout.hpp"
#include "plan/program.hpp"

namespace zt {

struct StagePlan {
  std::vector<UnitId> units;
  Layout layout;
  Table<BufferId, Buffer> buffers;
  PerValue<Tier, std::int64_t, 2> arena_bytes{};  ///< On the device, and on the host.
  Program share;     ///< After loading: the owners fill in each other's parts of the weights that are kept whole.
  Program train;     ///< One optimizer step.
  Program evaluate;  ///< The loss of as many micro-batches, ending in Agree, which then reads no gradient.

  /// Names a rank's own part of a bucket in one of its group's Residents.
  [[nodiscard]] BucketView own_part(BucketId bucket, BufferId resident) const;
  /// The elements of its buffer that a view stands for on a rank.
  [[nodiscard]] Range range_of(BucketId bucket, const BucketView& view, const Mesh& mesh, int rank) const;
};

/// One schedule entry: a phase of one chunk of consecutive units, timed in units of its cost.
struct TimedTask {
  int stage = 0;
  int chunk = 0;  ///< Counts through the whole model.
  int micro_batch = 0;
  Phase phase = Phase::forward;
  double start = 0;
  double end = 0;
};

struct Plan {
  Mesh mesh;
  std::vector<Axes> teams;  ///< The world, the pipeline, and whatever others the programs communicate in.
  int micro_batches = 1;
  std::vector<StagePlan> stages;
  std::vector<TimedTask> timeline;  ///< The step with free transfers, in order of start.
  std::vector<std::string> notices;
};

/// Plans a job whose config has been loaded for `world_size` ranks. A split that cannot be made is an InputError.
Plan make_plan(const Config& config, const ModelProfile& model, int world_size);

/// The same without the training program, for a model that is only run.
Plan make_evaluation_plan(const Config& config, const ModelProfile& model, int world_size);

/// One line for an error or a trace, such as "reduce bucket 3".
std::string describe(const Instruction& instruction, const StagePlan& stage, const ModelProfile& model);

}  // namespace zt
