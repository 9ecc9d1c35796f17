#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "config/config.hpp"
#include "graph/compile.hpp"
#include "graph/model.hpp"
#include "support/error.hpp"

namespace zt {

/// What follows from a run's tokenizer or adapter, and not from its keys.
struct Implied {
  /// Special tokens by their keys, such as eos_token_id, to take the place of a family's defaults.
  std::map<std::string, std::int32_t> token_ids;
  std::int64_t least_vocab_size = 0;
  bool untied = false;
};

/// Builds the model that `folder`'s config.json and the inline keys describe, with model.freeze, LoRA and DPO applied.
/// `folder` is empty without model.from. It returns nothing if it added to `problems`, and reads no weights.
std::optional<Model> build_model(const Config& config, const std::filesystem::path& folder, Problems& problems,
                                 const Implied& implied = {});

/// Sets inline keys that make `model` tiny. If `longest_window` is not 0, it becomes the size of its sliding window.
void shrink_model(const Model& model, std::int64_t longest_window, RowRanks ranks, ModelConfig& config);

/// Whether the blocks' linear layers of the model that a config.json describes have weights of [in, out].
bool stores_transposed(std::string_view config_json);
bool stores_experts_transposed(std::string_view config_json);

/// How a loaded config asks for its model to be compiled.
CompileOptions compile_options(const Config& config, const std::optional<GpuTarget>& gpu, int examples_per_row);

}  // namespace zt
