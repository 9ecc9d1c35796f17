#pragma once

// The small files that lie beside a model's weights.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/manifest.hpp"
#include "checkpoint/safetensors.hpp"

namespace zt {

/// Contents by relative path.
using Files = std::map<std::string, std::string>;

void write_files(const fs::path& folder, const Files& files);

/// The tokenizer, chat templates and generation config that a run inherits, read from where the run found them.
Files inherited_files(const RunDescription& run);

/// Keeps a copy of those in the run's folder, so that exports outlive the folders that they came from.
void keep_inherited_files(const fs::path& run_dir, const Files& inherited);

/// Everything but the weights: config.json, generation_config.json and the tokenizer.
Files model_files(const fs::path& run_dir, const RunDescription& run, DType dtype);

/// What a folder's generation_config.json says about greedy text.
struct GenerationConfig {
  std::optional<std::vector<std::int32_t>> eos_ids;  ///< Nothing without that file; config.json's then hold.
  float repetition_penalty = 1;
  std::vector<std::string> unapplied;  ///< The other keys that it sets and that would change the text.
};

GenerationConfig read_generation_config(const fs::path& folder);

/// What an adapter needs beside it: the tokenizer and the generation config, unless its base's will do.
Files adapter_files(const fs::path& run_dir, const RunDescription& run);

/// model.safetensors.index.json, from the tensors of each file.
std::string safetensors_index(const std::map<std::string, std::vector<StoredTensor>>& files);

}  // namespace zt
