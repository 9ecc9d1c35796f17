#pragma once

// The model that a job starts from: where it is, and what its tokenizer and its adapter make of it.

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/starting_weights.hpp"
#include "models/models.hpp"

namespace zt {

struct StartingModel {
  ModelSource source;
  Implied implied;
  Model model;
};

/// Finds and builds it, and gives the keys of [lora] that were left out the adapter's values. It reads none of the
/// base's weights. Nothing if it added to `problems`.
std::optional<StartingModel> describe_start(Config& config, Fetch fetch, Problems& problems);

/// What a user names to try or to score: a model, an adapter, a run, or a checkpoint.
struct TrainedModel {
  std::string from;  ///< As model.from takes it, unless there is a checkpoint.
  std::optional<Checkpoint> checkpoint;
};

/// A run stands for its final/, or else for its newest whole checkpoint.
TrainedModel find_trained(const std::string& named, const Peers& peers = {});

/// Gives `config` the model, the tokenizer and the LoRA of a checkpoint's run.
void adopt_model(Config& config, const Checkpoint& checkpoint);

}  // namespace zt
