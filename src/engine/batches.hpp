#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "config/config.hpp"
#include "data/dataset.hpp"
#include "engine/device.hpp"
#include "engine/segments.hpp"
#include "engine/unit_runner.hpp"

namespace zt {

/// One replica's rows of a global batch, laid out as they will lie on the device.
struct HostBatch {
  std::vector<std::byte> bytes;
  std::vector<Segments> segments;  ///< Of each micro-batch, without their bounds' address.
  // These are of the whole global batch.
  std::int64_t terms = 0;        ///< Of the loss: labels, or pairs.
  std::int64_t real_tokens = 0;  ///< Without the padding. Only the first replica, which reports, counts them.
};

/// Reads a replica's micro-batches, and keeps the device memory that they go to. Every pipeline stage reads its own.
class Batches {
 public:
  Batches(const Config& config, int examples_per_row, int replica, Device& device);

  /// The global batch that starts at `first_sample`, with the dropout keys of `step`. Any thread may call it.
  /// `references` has each pair's margin under the starting model, or is empty for zeros.
  [[nodiscard]] HostBatch read(const Dataset& dataset, std::int64_t first_sample, std::int64_t step,
                               std::span<const float> references = {}) const;
  /// Queues the copy to the device, behind the work that still reads the last batch.
  void upload(HostBatch batch, double loss_scale);
  /// Where a micro-batch is on the device; its loss_sum is left to the caller.
  [[nodiscard]] MicroBatch micro_batch(int index) const { return in_place(index, index); }
  /// The same, after queueing its copy to the first one's place. One recorded graph then serves all micro-batches.
  MicroBatch in_first_place(int index);
  /// Where the head leaves the margins of this replica's pairs: pairs_per_row places for each row of the global batch.
  [[nodiscard]] Elements margins() const;

 private:
  /// Byte offsets within a micro-batch's block.
  struct Offsets {
    std::int64_t tokens = 0, labels = 0, positions = 0, segment_bounds = 0, row_keys = 0, real_tokens = 0, pairs = 0,
                 end = 0;
  };

  [[nodiscard]] std::int64_t block_offset(std::int64_t micro_batch) const;
  void list_pairs(const std::vector<PairPlace>& places, std::int64_t row, std::int64_t global_row,
                  std::span<const float> references, std::byte* block) const;
  [[nodiscard]] MicroBatch in_place(int index, int place) const;

  const Config& config_;
  int replica_;
  Device& device_;
  SegmentLimits limits_;
  Offsets offsets_;
  std::shared_ptr<std::byte> memory_;
  std::shared_ptr<std::byte> pair_results_;  ///< Under DPO: the margins, and then a number for each token.
  HostBatch uploaded_;
  int in_first_place_ = 0;
};

}  // namespace zt
