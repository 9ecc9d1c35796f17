#pragma once

// What run.toml says, as plain data. Defaults, limits and help text are in the schema.

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "support/axes.hpp"
#include "support/dtype.hpp"

namespace zt {

enum class DeviceChoice : std::uint8_t { automatic, cpu, cuda };
enum class TokenDType : std::uint8_t { uint16, uint32 };
enum class SpecialTokens : std::uint8_t { text, tokens };
enum class OptimizerType : std::uint8_t { adamw, sgd, muon };
enum class LrScheduleType : std::uint8_t { constant, linear, cosine, wsd };
enum class WarmupType : std::uint8_t { linear, log };
enum class Schedule : std::uint8_t { one_f_one_b, gpipe, interleaved, zero_bubble };
enum class Partition : std::uint8_t { balanced, parameters, uniform, listed };
enum class CompileMode : std::uint8_t { off, standard, reduce_overhead };
enum class CheckpointingMode : std::uint8_t { none, selective, full };
enum class Products : std::uint8_t { dtype, fp8 };
enum class BaseDType : std::uint8_t { dtype, nf4 };
/// Where memory is. On a CPU the device's and the host's are the same chips, and are still kept apart.
enum class Tier : std::uint8_t { device, host, disk };

struct RunConfig {
  std::filesystem::path output_dir;
  std::optional<std::int64_t> steps;
  std::optional<double> epochs;
  std::int64_t seed = 0;
  DeviceChoice device = DeviceChoice::automatic;
  int threads = 0;
  std::int64_t eval_every = 0;
  bool eval_at_start = false;
  std::int64_t patience = 0;
  bool deterministic = false;
};

struct ModelConfig {
  std::string from;  ///< An absolute path, a hub id, or empty.
  std::string type;
  std::vector<std::string> freeze;
  std::map<std::string, std::string> keys;  ///< Inline config.json keys, each value as JSON text.
};

struct DataSource {
  std::string path;  ///< An absolute path or glob.
  std::optional<double> weight;
};

/// The text around one role's turns, in place of a chat template.
struct RoleFormat {
  std::string prefix;
  std::string suffix;
};

/// Attention on a GPU takes memory for each example, so a row takes no more than this.
inline constexpr int max_examples_per_row = 256;

struct DataConfig {
  std::vector<DataSource> train;
  std::vector<DataSource> validation;
  double validation_split = 0;
  std::int64_t validation_samples = 0;
  std::string tokenizer;  ///< "bytes", an absolute path, or empty for the model's own (bytes without model.from).
  std::optional<TokenDType> token_dtype;
  bool pack = true;
  std::int64_t sequence_length = 0;
  bool shuffle = true;
  std::map<std::string, RoleFormat> chat;  ///< By role: system, user, assistant.
  std::filesystem::path chat_template;
  std::map<std::string, std::string> columns;  ///< The file's name for each of our fields that has another.
  std::vector<std::string> ignore_fields;
  SpecialTokens special_tokens = SpecialTokens::text;
  bool split_turns = false;
  bool separate_documents = false;
  std::vector<std::string> new_tokens;  ///< model.new_tokens.
  bool pairs = false;                   ///< Under [dpo], each record has a chosen and a rejected answer.

  [[nodiscard]] bool validates() const { return !validation.empty() || validation_split > 0; }
  /// The most that a row can hold.
  [[nodiscard]] std::int64_t pairs_per_row() const {
    if (!pairs) return 0;
    return pack ? std::clamp<std::int64_t>(sequence_length / 2, 1, max_examples_per_row / 2) : 1;
  }
};

/// As written, 0 stands for a size that was left out. Loading fills in all three.
struct BatchConfig {
  std::int64_t global_size = 0;
  std::int64_t micro_size = 0;
  std::int64_t accumulation_steps = 0;

  /// See ConfigRequest::layout_is_open.
  [[nodiscard]] bool is_open() const { return micro_size == 0; }
};

struct OptimizerConfig {
  OptimizerType type = OptimizerType::adamw;
  double lr = 3e-4;
  std::array<double, 2> betas{0.9, 0.95};
  double eps = 1e-8;
  double momentum = 0;
  double weight_decay = 0.1;
  double max_grad_norm = 1;
  double muon_momentum = 0.95;
  double muon_least_norm = 1e-7;  ///< No key. Muon divides a direction by its norm, or by this if that is smaller.
  DType state_dtype = DType::f32;
};

struct LrScheduleConfig {
  LrScheduleType type = LrScheduleType::constant;
  std::int64_t warmup_steps = 0;
  std::optional<double> warmup_ratio;
  WarmupType warmup_type = WarmupType::linear;
  double warmup_start_lr = 0;
  bool deepspeed_timing = false;
  double min_lr = 0;
  double decay_ratio = 0.1;
  std::optional<std::int64_t> total_steps;
  std::int64_t start_step = 0;
};

struct ZeroConfig {
  int stage = 1;
  int shard_size = 0;  ///< 0 is all data-parallel ranks.
  bool round_robin_gradients = false;
  bool overlap_comm = true;
  bool contiguous_gradients = true;
  std::int64_t reduce_bucket_size = 25'000'000;
  int prefetch_units = 1;
};

struct PipelineConfig {
  int stages = 1;
  Schedule schedule = Schedule::one_f_one_b;
  int chunks = 2;
  Partition partition = Partition::balanced;
  std::vector<int> blocks_per_stage;  ///< For Partition::listed.
};

struct OffloadConfig {
  Tier optimizer = Tier::device;
  Tier weights = Tier::device;
  Tier activations = Tier::device;
  std::filesystem::path folder;  ///< Empty for run.output_dir.

  [[nodiscard]] bool moves_parameters() const { return optimizer != Tier::device || weights != Tier::device; }
  [[nodiscard]] bool moves_any() const { return moves_parameters() || activations != Tier::device; }
};

struct ExpertsConfig {
  double balance_weight = 0;
};

struct PrecisionConfig {
  DType dtype = DType::f32;
  bool tf32 = false;
  bool main_grad = true;
  DType reduce_dtype = DType::f32;
  double initial_loss_scale = 65536;      ///< fp16 only.
  std::int64_t loss_scale_window = 1000;  ///< Steps without an overflow after which the scale doubles.
  Products products = Products::dtype;
};

struct CheckpointConfig {
  std::int64_t every = 0;
  double every_minutes = 30;
  int keep = 2;
  bool keep_best = false;
  std::filesystem::path from;
};

struct LoraConfig {
  int rank = 8;
  double alpha = 16;
  std::vector<std::string> targets{"q_proj", "v_proj"};
  BaseDType base_dtype = BaseDType::dtype;
  double dropout = 0;
  std::vector<std::string> also_train;
};

struct DpoConfig {
  double beta = 0.1;
};

struct LaunchConfig {
  int nproc_per_node = 1;
  double timeout_seconds = 600;
};

struct Config {
  RunConfig run;
  ModelConfig model;
  DataConfig data;
  BatchConfig batch;
  OptimizerConfig optimizer;
  LrScheduleConfig lr_schedule;
  ZeroConfig zero;
  PipelineConfig pipeline;
  RowRanks parallel;
  OffloadConfig offload;
  ExpertsConfig experts;
  PrecisionConfig precision;
  CompileMode compile = CompileMode::standard;
  CheckpointingMode activation_checkpointing = CheckpointingMode::none;
  CheckpointConfig checkpoint;
  std::optional<LoraConfig> lora;
  std::optional<DpoConfig> dpo;
  LaunchConfig launch;

  std::string file;                            ///< The config's path as the user typed it.
  std::map<std::string, std::string> origins;  ///< For each key that the user set: "run.toml:14" or "--set".
  /// The tables with a key that was refused or is missing. Such a key holds its default.
  std::set<std::string> refused_tables;

  /// The ranks that one row passes through. The world has so many for each data-parallel rank.
  [[nodiscard]] int ranks_per_replica() const { return pipeline.stages * parallel.size(); }
  [[nodiscard]] const std::filesystem::path& offload_folder() const {
    return offload.folder.empty() ? run.output_dir : offload.folder;
  }
  /// Whether a table, such as "model", says what the user meant, so that it is worth checking further.
  [[nodiscard]] bool is_usable(const std::string& table) const { return !refused_tables.contains(table); }
  [[nodiscard]] bool is_set(const std::string& key) const { return origins.contains(key); }
  /// Where a message about `key` should point.
  [[nodiscard]] const std::string& origin(const std::string& key) const { return is_set(key) ? origins.at(key) : file; }
};

}  // namespace zt
