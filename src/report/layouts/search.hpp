#pragma once

// The search for the layouts under which a job fits, and is quickest.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "config/hardware.hpp"
#include "graph/model.hpp"
#include "graph/options.hpp"
#include "plan/predict.hpp"
#include "plan/time/simulator.hpp"

namespace zt {

struct MemoryLimits {
  std::optional<std::int64_t> device_bytes;  ///< For each rank, with a GPU's overhead.
  std::optional<std::int64_t> node_bytes;    ///< Of the host, for a node's ranks together.

  [[nodiscard]] bool allow(const Prediction& prediction, int ranks_per_node, bool cuda) const {
    return (!device_bytes || largest_device_need(prediction) <= *device_bytes) &&
           (!node_bytes || largest_host_need(prediction, ranks_per_node, cuda) <= *node_bytes);
  }
};

struct SearchOptions {
  std::size_t most_layouts = 1;
  /// A layout counts as slower by this share for each setting that it changes, so that none changes for a trifle; and
  /// by half of it for each doubling of the traffic, since the links are what is least known of a cluster.
  double cost_of_change = 0.04;
  bool may_offload = true;
};

struct LayoutQuestion {
  Config config;  ///< Of its batch, only the global size need suit the ranks.
  int world_size = 1;
  Hardware hardware;
  MemoryLimits limits;
  SearchOptions options;
  const Model* model = nullptr;
  std::function<CompileOptions(const Config&)> compile_options;
};

struct FittingLayout {
  Config config;
  std::vector<std::string> sets;  ///< What --set needs to get there: "zero.stage=3".
  Prediction prediction;
  StepTime time;
};

struct LayoutAnswer {
  std::vector<FittingLayout> layouts;  ///< The quickest first, with one for each mesh and ZeRO stage.
  /// If there is none: about what the leanest needs of a device. Nothing if the ranks suit no layout at all.
  std::optional<std::int64_t> least_device_bytes;
};

LayoutAnswer find_layouts(const LayoutQuestion& question);

/// A zero.reduce_bucket_size that gives each of so many owners a slice that outweighs a hop's latency.
std::int64_t bucket_size_for(std::int64_t owners);

}  // namespace zt
