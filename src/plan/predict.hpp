#pragma once

// What a plan will cost each rank, found without running it.

#include <cstdint>
#include <vector>

#include "config/config.hpp"
#include "graph/profile.hpp"
#include "plan/plan.hpp"

namespace zt {

/// On a GPU, for copies to or from the host that also add or convert.
inline constexpr std::int64_t conversion_room_bytes = std::int64_t{24} << 20U;

/// Tokens, labels, positions and segment bounds, which a rank holds for the whole step.
inline constexpr std::int64_t batch_bytes_per_token = 16;

inline constexpr std::size_t purpose_count = 5;
using BytesByPurpose = PerValue<Purpose, std::int64_t, purpose_count>;

struct RankPrediction {
  int rank = 0;
  int stage = 0;
  std::int64_t owned_elements = 0;       ///< Of parameters, in Layout::owned of its buckets; padding does not count.
  std::int64_t peak_tensor_bytes = 0;    ///< On the device, in a training step.
  BytesByPurpose peak_by_purpose{};      ///< Adds up to peak_tensor_bytes.
  std::int64_t overhead_bytes = 0;       ///< What a GPU holds beside tensors: the CUDA context and NCCL's buffers.
  std::int64_t late_overhead_bytes = 0;  ///< The part of that which it takes only once steps run.
  std::int64_t host_bytes = 0;  ///< Apart from the peak: what is offloaded there, and the snapshot that a save holds.
  std::int64_t offloaded_bytes = 0;               ///< The part of that which it always holds.
  std::int64_t disk_bytes = 0;                    ///< In offload.folder.
  std::int64_t bytes_moved_per_step = 0;          ///< Between the device and the host, both ways.
  std::int64_t bytes_sent_per_step = 0;           ///< In collectives and along the pipeline.
  std::int64_t bytes_between_nodes_per_step = 0;  ///< The part of that which goes to other machines.
  std::int64_t collectives_per_step = 0;  ///< Gathers, reductions and Agree; pipeline messages are not collectives.

  [[nodiscard]] std::int64_t device_bytes() const { return peak_tensor_bytes + overhead_bytes; }
};

struct Prediction {
  std::vector<RankPrediction> ranks;
  double bubble_fraction = 0;
};

/// `cuda` says that the job runs on GPUs, where kernels and cuBLAS keep workspaces.
Prediction predict(const Plan& plan, const Config& config, const ModelProfile& model, bool cuda);

/// The share of the timeline in which a stage is idle, averaged over the stages.
double bubble_fraction(const Plan& plan);

/// What a GPU holds beside tensors and graphs, with so many of NCCL's groups.
std::int64_t gpu_overhead_bytes(std::int64_t nccl_groups);

/// The largest peak_tensor_bytes of any rank.
std::int64_t largest_peak(const Prediction& prediction);

/// The most that any rank needs of its device, overhead included.
std::int64_t largest_device_need(const Prediction& prediction);

/// The largest collectives_per_step of any rank.
std::int64_t most_collectives(const Prediction& prediction);

/// The largest bytes_sent_per_step of any rank.
std::int64_t most_bytes_sent(const Prediction& prediction);

/// The largest bytes_between_nodes_per_step of any rank.
std::int64_t most_bytes_between_nodes(const Prediction& prediction);

/// The host memory that the fullest machine needs during a save, with `ranks_per_node` ranks on each.
std::int64_t largest_host_need(const Prediction& prediction, int ranks_per_node, bool cuda);

}  // namespace zt
