#include "report/layouts/candidate.hpp"

#include <algorithm>

#include "config/load.hpp"

namespace zt::layouts {

Candidate candidate_of(const Config& config) {
  const PipelineConfig& pipeline = config.pipeline;
  const bool interleaves = pipeline.schedule == Schedule::interleaved && pipeline.stages > 1;
  return {.parallel = config.parallel,
          .stages = pipeline.stages,
          .schedule = pipeline.stages > 1 ? pipeline.schedule : Schedule::one_f_one_b,
          .chunks = interleaves ? pipeline.chunks : 1,
          .zero_stage = config.zero.stage,
          .shard_size = config.zero.stage > 0 ? config.zero.shard_size : 0,
          .bucket_size = config.zero.reduce_bucket_size,
          .micro_size = config.batch.micro_size,
          .micro_batches = config.batch.accumulation_steps,
          .checkpointing = config.activation_checkpointing,
          .offloading = {config.offload.optimizer, config.offload.weights, config.offload.activations}};
}

Config with_candidate(Config config, const Candidate& candidate) {
  PipelineConfig& pipeline = config.pipeline;
  config.parallel = candidate.parallel;
  pipeline.stages = candidate.stages;
  pipeline.schedule = candidate.schedule;
  if (candidate.chunks > 1) pipeline.chunks = candidate.chunks;
  if (pipeline.partition == Partition::listed) pipeline.partition = Partition::balanced;
  pipeline.blocks_per_stage.clear();
  config.zero.stage = candidate.zero_stage;
  if (candidate.zero_stage > 0) config.zero.shard_size = candidate.shard_size;
  config.zero.reduce_bucket_size = candidate.bucket_size;
  config.batch.micro_size = candidate.micro_size;
  config.batch.accumulation_steps = candidate.micro_batches;
  config.activation_checkpointing = candidate.checkpointing;
  config.offload = {candidate.offloading.optimizer, candidate.offloading.weights, candidate.offloading.activations,
                    config.offload.folder};
  return config;
}

int stage_in_effect(const Candidate& candidate) {
  if (candidate.zero_stage == 0) return 0;
  if (candidate.offloading.optimizer == Tier::device) return candidate.zero_stage;
  return candidate.offloading.weights == Tier::device ? std::max(candidate.zero_stage, 2) : 3;
}

int count_changes(const Candidate& from, const Candidate& to) {
  const std::array differences{from.parallel.tensor != to.parallel.tensor,
                               from.parallel.context != to.parallel.context,
                               from.parallel.expert != to.parallel.expert,
                               from.stages != to.stages,
                               from.schedule != to.schedule || from.chunks != to.chunks,
                               from.zero_stage != to.zero_stage,
                               from.shard_size != to.shard_size,
                               from.micro_size != to.micro_size,
                               from.checkpointing != to.checkpointing,
                               from.offloading.optimizer != to.offloading.optimizer,
                               from.offloading.weights != to.offloading.weights,
                               from.offloading.activations != to.offloading.activations};
  return static_cast<int>(std::ranges::count(differences, true));
}

std::vector<std::string> sets_between(const Config& from, const Config& to) {
  std::vector<std::string> sets;
  const auto set = [&](const std::string& key) {
    std::string value = value_text(to, key);
    std::erase(value, ' ');
    sets.push_back(key + '=' + value);
  };
  for (const std::string key :
       {"parallel.tensor", "parallel.context", "parallel.expert", "pipeline.stages", "pipeline.schedule",
        "pipeline.chunks", "pipeline.partition", "zero.stage", "zero.shard_size", "zero.reduce_bucket_size",
        "activation_checkpointing.mode", "offload.optimizer", "offload.weights", "offload.activations"}) {
    if (value_text(from, key) != value_text(to, key)) set(key);
  }
  const bool resized = to.batch.micro_size != from.batch.micro_size;
  if (resized || to.batch.accumulation_steps != from.batch.accumulation_steps) {
    // The sizes that end up given must agree with each other, and be enough to keep the global size.
    if (resized || !from.is_set("batch.micro_size")) set("batch.micro_size");
    if (from.is_set("batch.accumulation_steps") || !from.is_set("batch.global_size")) set("batch.accumulation_steps");
  }
  return sets;
}

}  // namespace zt::layouts
