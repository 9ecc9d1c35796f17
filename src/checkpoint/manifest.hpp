#pragma once

// manifest.json: what a checkpoint holds, and where. docs/checkpoints.md describes the format.

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/tensor_source.hpp"
#include "config/config.hpp"
#include "graph/file_names.hpp"
#include "graph/parameter.hpp"
#include "support/error.hpp"
#include "support/nf4.hpp"

namespace zt {

inline constexpr int checkpoint_version = 2;
inline constexpr std::int64_t manifest_limit_bytes = std::int64_t{256} << 20U;
/// A shard has a checksum for each block of this size, so that any number of ranks can share out the checking.
inline constexpr std::int64_t checksum_block_bytes = std::int64_t{4} << 20U;

/// How a run's validations have gone.
struct Validations {
  std::string data;  ///< Losses compare only on the same.
  std::optional<std::int64_t> last_step, best_step;
  double best_loss = 0;
  std::int64_t since_best = 0;
};

/// How far a run has come.
struct RunState {
  std::int64_t step = 0;     ///< Finished steps.
  std::int64_t updates = 0;  ///< Those of them that were not skipped: Adam's count.
  double loss_scale = 1;
  std::int64_t steps_since_scale_change = 0;
  std::int64_t samples_consumed = 0;
  Validations validations;
};

struct NewToken {
  std::string content;
  std::int64_t id = 0;
  bool special = false;
};

/// What a run is; the same for all of one job's checkpoints.
struct RunDescription {
  std::string config_toml;   ///< The resolved config.
  std::string model_config;  ///< The text of the model's config.json, inline keys included.
  std::string data_fingerprint;
  std::int64_t schedule_steps = 0;  ///< The learning-rate schedule's total.
  DType dtype = DType::f32;         ///< precision.dtype, which exports default to.
  std::optional<LoraConfig> lora;
  std::string model_from;                ///< What an adapter names as its base.
  std::string model_folder;              ///< Where that was found; empty for a random start.
  std::string tokenizer;                 ///< "bytes", a folder, a tokenizer.json, or empty for none.
  std::string chat_template;             ///< To take the place of the tokenizer's, unless it is empty.
  std::vector<std::int64_t> end_tokens;  ///< To add to those of the generation config.
  Prefixes file_prefixes;                ///< For the names in an export.
  Slices file_slices;                    ///< Likewise.
  std::vector<NewToken> new_tokens;      ///< To add to the tokenizer's files.
  std::string base_fingerprint;          ///< Of the weights that LoRA's factors are trained on; may be empty.
};

/// A range of one tensor's weights or moments.
struct Piece {
  std::string name;
  std::string kind{weights_kind};
  Range elements;  ///< Within the window.
  DType dtype = DType::f32;
  bool frozen = false;
  Window window;
  int nf4_block = 0;  ///< If it is kept as blocks of NF4, which are then taken as words of i32.
};

/// How many elements of its dtype a Piece or a StoredPiece takes.
std::int64_t stored_count(const auto& piece) {
  const std::int64_t values = piece.elements.size();
  return piece.nf4_block > 0 ? nf4_bytes(values, piece.nf4_block) / size_of(piece.dtype) : values;
}

struct StoredPiece {
  Range elements;
  DType dtype = DType::f32;
  std::int64_t shard = 0;
  std::int64_t offset = 0;  ///< In bytes, from the start of the shard's file.
  Window window;
  int nf4_block = 0;
};

struct SavedTensor {
  std::string name;
  std::vector<std::int64_t> shape;
  bool adapter = false;
  /// By StateKind. Each list tiles the tensor: window after window, each in order.
  std::map<std::string, std::vector<StoredPiece>, std::less<>> pieces;

  bool is_fp32 = false;  ///< In every export.
  bool with_adapter = false;

  /// Empty for what is not kept.
  [[nodiscard]] std::span<const StoredPiece> of(StateKind kind) const {
    const auto found = pieces.find(kind);
    return found == pieces.end() ? std::span<const StoredPiece>() : found->second;
  }
};

struct ShardFile {
  std::int64_t bytes = 0;
  std::vector<std::string> checksums;
  std::string file;
};

struct Manifest {
  RunState state;
  RunDescription run;
  std::vector<ShardFile> shards;
  std::vector<SavedTensor> tensors;
  std::string checksum;  ///< Of the text that it was parsed from, which tells one checkpoint from any other.
};

/// A checkpoint that a later zerotrain wrote. It is not damaged, so nothing may pass over it or replace it.
class NewerFormatError : public InputError {
 public:
  using InputError::InputError;
};

/// "rank-00003.safetensors", or "frozen-00003.safetensors".
std::string shard_file_name(std::int64_t rank, bool frozen = false);
/// The shard that holds, whole and under their own names, the tensors that are no part of the trained model.
inline constexpr std::string_view carried_file_name = "carried.safetensors";
/// The shard with DPO's scores of the starting model.
inline constexpr std::string_view scores_file_name = "scores.safetensors";

std::string name_in_files(std::string_view name, const Prefixes& prefixes);

/// "X.3.w1.weight" for X.gate_up_proj.
std::string name_of_slice(std::string_view whole, std::int64_t expert, std::string_view part);

/// XXH3's 64 bits, in hexadecimal.
std::string checksum_of(std::span<const std::byte> bytes);

/// The parameters' named tensors, with no pieces yet.
std::vector<SavedTensor> list_tensors(const Parameters& parameters);

/// The text of manifest.json, whose first line holds the checksum of the rest.
std::string format_manifest(const Manifest& manifest);

/// The reverse. Damage is an InputError that starts with `where`. What it returns is consistent: pieces tile their
/// tensors and lie within their shards.
Manifest parse_manifest(std::string_view text, std::string_view where);

/// Joins manifests that each list one rank's shards and their pieces, given in rank order as format_manifest's text.
/// `whole` brings the state, the description and every tensor.
Manifest join_manifests(Manifest whole, std::span<const std::string> parts);

}  // namespace zt
