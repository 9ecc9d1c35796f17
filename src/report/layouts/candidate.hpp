#pragma once

// The settings that decide a job's speed and memory, and not what it trains.

#include <string>
#include <vector>

#include "config/config.hpp"

namespace zt::layouts {

struct Offloading {
  Tier optimizer = Tier::device;
  Tier weights = Tier::device;
  Tier activations = Tier::device;

  auto operator<=>(const Offloading&) const = default;
};

/// All of those but the partition, which follows from them.
struct Candidate {
  RowRanks parallel;
  int stages = 1;
  Schedule schedule = Schedule::one_f_one_b;
  int chunks = 1;
  int zero_stage = 1;
  int shard_size = 0;
  std::int64_t bucket_size = 0;
  std::int64_t micro_size = 1;
  std::int64_t micro_batches = 1;
  CheckpointingMode checkpointing = CheckpointingMode::none;
  Offloading offloading;
};

Candidate candidate_of(const Config& config);

/// `config` under those settings. A listed partition becomes a balanced one.
Config with_candidate(Config config, const Candidate& candidate);

/// What is offloaded is cut as by a higher ZeRO stage.
int stage_in_effect(const Candidate& candidate);

/// In how many of the user's choices they differ.
int count_changes(const Candidate& from, const Candidate& to);

/// What --set needs to get from one config to the other: "zero.stage=3".
std::vector<std::string> sets_between(const Config& from, const Config& to);

}  // namespace zt::layouts
