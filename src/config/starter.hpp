#pragma once

// The settings that `zerotrain init` proposes, and the file that it writes. Whether they fit is the planner's to say.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "config/commented_toml.hpp"
#include "config/config.hpp"

namespace zt {

/// The names of the sizes for a random start, smallest first.
std::vector<std::string> preset_names();

/// A first config. Paths are as the file spells them.
struct Starter {
  /// What it gives up to fit in memory, the mildest first.
  enum class Saving : std::uint8_t { none, bf16_state, lora, nf4 };

  std::string output_dir;
  std::string model;  ///< Empty for `preset`.
  std::string preset;
  std::string tokenizer;  ///< Empty for the default.
  std::int64_t vocab_size = 0;
  std::optional<std::int32_t> bos_id;
  std::optional<std::int32_t> eos_id;
  std::vector<std::string> train;
  std::vector<std::string> validation;
  double validation_split = 0;
  std::map<std::string, std::string> columns;
  bool pairs = false;
  bool asks_for_lora = false;

  bool cuda = false;
  bool gpu_is_unusable = false;
  int ranks = 1;
  int cores = 1;
  DType dtype = DType::f32;

  std::int64_t parameters = 0;
  std::int64_t samples = 0;  ///< In one epoch, at sequence_length.

  std::int64_t sequence_length = 1;
  std::int64_t steps = 1;
  std::int64_t global_size = 1;
  std::int64_t micro_size = 1;
  int zero_stage = 1;
  std::optional<std::int64_t> bucket_size;
  int ranks_per_replica = 1;
  std::vector<TomlLine> layout;  ///< Any other keys that make it fit.
  Saving saving = Saving::none;
  std::string memory_note;  ///< What the planner says of the result.

  [[nodiscard]] bool has_lora() const { return asks_for_lora || saving >= Saving::lora; }
};

/// A row length for the device and for data of so many `tokens`, which holds its longest example if it has examples.
/// `longest` is 0 if the model has no limit.
std::int64_t choose_sequence_length(const Starter& starter, std::int64_t tokens, std::int64_t longest_example,
                                    std::int64_t longest);

/// Chooses the batch sizes and the steps, from the model's size, the data's and the device.
void choose_batch_and_steps(Starter& starter);

std::string starter_toml(const Starter& starter);

}  // namespace zt
