#pragma once

// Tiny models of every family, compiled as a run would, under any settings of the planner.

#include <fmt/ranges.h>

#include <cstdlib>
#include <numeric>

#include "models/models.hpp"
#include "support/random.hpp"
#include "tests/plan/synthetic.hpp"

namespace zt::synthetic {

struct RandomJob {
  Config config;
  Model model;
  CompiledModel compiled;
  int world_size = 1;
};

/// scripts/random-jobs asks for the long sweeps.
inline std::uint64_t sweep_size(std::uint64_t quick, std::uint64_t whole) {
  return std::getenv("ZEROTRAIN_LONG_SWEEPS") != nullptr ? whole : quick;
}

/// Seeded choices.
struct Dice {
  std::uint64_t seed = 0;
  std::uint64_t throws = 0;

  int between(int low, int high) {
    return low + static_cast<int>(mix(seed, throws++) % static_cast<std::uint64_t>(high - low + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class T>
  T among(std::initializer_list<T> values) {
    return values.begin()[between(0, static_cast<int>(values.size()) - 1)];
  }
};

inline void draw_experts(Dice& dice, Config& config) {
  ModelConfig& model = config.model;
  const auto set = [&](const char* key, const auto& value) { model.keys[key] = fmt::format("{}", value); };
  const bool latent = model.type == "deepseek_v3";
  set(latent ? "n_routed_experts" : "num_experts", 12);
  const int chosen = dice.between(1, 3);
  set(model.type == "gemma4" ? "top_k_experts" : "num_experts_per_tok", chosen);
  if (model.type != "mixtral" && model.type != "gpt_oss") set("moe_intermediate_size", 12 * dice.between(1, 2));
  if (model.type == "gemma4") set("enable_moe_block", true);
  if (model.type == "qwen3_5_moe") set("shared_expert_intermediate_size", 12);
  if (latent) {
    for (const char* key : {"num_key_value_heads", "head_dim"}) model.keys.erase(key);
    for (const char* key : {"q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"})
      set(key, dice.between(3, 7));
    for (const char* key : {"qk_rope_head_dim", "n_group"}) set(key, 2);
    set("topk_group", 1);
    set("first_k_dense_replace", 0);
  }
  // One choice has the weight 1, so without a balance loss the router's gradient would be only rounding.
  config.experts.balance_weight = chosen == 1 || dice.one_in(2) ? 0.5 : 0.0;
}

inline bool has_experts(const ModelConfig& model) {
  return model.keys.contains("num_experts") || model.keys.contains("n_routed_experts");
}

inline void draw_model(Dice& dice, int blocks, Config& config) {
  ModelConfig& model = config.model;
  const auto set = [&](const char* key, const auto& value) { model.keys[key] = fmt::format("{}", value); };
  model.type = dice.among({"llama", "mistral", "qwen2", "qwen3", "gpt2", "qwen3_5", "gemma3", "gemma4", "gemma4",
                           "phi3", "smollm3", "granite", "olmo3", "ministral3"});
  const bool routed = dice.one_in(3);
  if (routed) model.type = dice.among({"qwen3_moe", "qwen3_5_moe", "mixtral", "gemma4", "gpt_oss", "deepseek_v3"});
  set("num_hidden_layers", blocks);
  set("hidden_size", 2 * dice.between(2, 12));
  set("num_attention_heads", 2);
  set("vocab_size", dice.between(5, 200));
  set("tie_word_embeddings", dice.one_in(2));
  if (model.type != "gpt2") {
    set("intermediate_size", dice.between(5, 53));
    set("num_key_value_heads", dice.between(1, 2));
    set("head_dim", 2 * dice.between(1, 4));
    set("attention_dropout", dice.among({0.0, 0.1}));
  }
  if (model.type.starts_with("qwen3_5")) {
    set("partial_rotary_factor", 1);
    set("linear_num_key_heads", dice.between(1, 2));
    for (const char* key : {"linear_num_value_heads", "full_attention_interval"}) set(key, 2);
    for (const char* key : {"linear_key_head_dim", "linear_value_head_dim"}) set(key, dice.between(2, 7));
  }
  if (model.type == "gemma4") {
    std::vector<std::string> types;
    for (int layer = blocks; layer-- > 0;) types.emplace_back(layer % 2 == 0 ? "full_attention" : "sliding_attention");
    set("layer_types", types);
    set("num_kv_shared_layers", dice.between(0, std::max(0, blocks - 2)));
    set("hidden_size_per_layer_input", dice.among({0, 3, 3}));
    set("vocab_size_per_layer_input", 200);
    set("global_head_dim", 8);
    set("attention_k_eq_v", dice.one_in(2));
  }
  if (routed) draw_experts(dice, config);
  if (dice.one_in(5)) {
    config.lora = LoraConfig{dice.between(1, 3), 2, {"all-linear"}};
    if (routed) config.lora->targets.emplace_back(dice.among({"experts.gate_up_proj", "experts.down_proj"}));
    return;
  }
  if (dice.one_in(5)) model.freeze.emplace_back(model.type == "gpt2" ? "*.ln_[12].*" : "*_layernorm.*");
  if (dice.one_in(4)) model.freeze.push_back(fmt::format("*.{}.*", dice.between(0, blocks - 1)));
  if (dice.one_in(4)) model.freeze.emplace_back(model.type == "gpt2" ? "*.w[tp]e.*" : "*.embed_tokens.*");
}

/// Splits rows and blocks, and widens the model to suit.
inline void draw_parallel(Dice& dice, Config& config) {
  const RowRanks ranks = config.parallel =
      dice.among<RowRanks>({{1, 2}, {2, 1}, {2, 2}, {1, 3}, {3, 1}, {1, 4}, {3, 2}, {2, 3}});
  ModelConfig& model = config.model;
  const auto set = [&](const char* key, int value) { model.keys[key] = std::to_string(value); };
  const int heads = ranks.size() * dice.between(1, 2);
  set("num_attention_heads", heads);
  set(model.type == "gpt2" ? "n_inner" : "intermediate_size", ranks.tensor * dice.between(1, 9));
  set("hidden_size", heads * dice.between(2, 4));
  if (model.keys.contains("num_key_value_heads"))
    set("num_key_value_heads", dice.among({1, ranks.context, ranks.tensor, heads}));
  if (model.type.starts_with("qwen3_5")) {
    set("linear_num_key_heads", ranks.size());
    set("linear_num_value_heads", heads);
  }
  if (config.compile == CompileMode::off) config.compile = CompileMode::reduce_overhead;
  config.data.sequence_length = std::int64_t{ranks.size()} * dice.between(2, 7);
  config.batch.micro_size = dice.between(1, 3);
}

/// What lets a large model onto a small device.
inline void draw_savings(Dice& dice, Config& config) {
  config.offload = {dice.among({Tier::device, Tier::host, Tier::host, Tier::disk}),
                    dice.among({Tier::device, Tier::host}), dice.among({Tier::device, Tier::host}),
                    std::filesystem::temp_directory_path()};
  if (dice.one_in(2)) config.optimizer.type = OptimizerType::muon;
  if (dice.one_in(3)) config.optimizer.state_dtype = DType::bf16;
  if (config.precision.dtype == DType::bf16 && dice.one_in(2)) config.precision.products = Products::fp8;
  if (!config.lora && config.model.freeze.empty() && dice.one_in(3)) config.lora = LoraConfig{2, 2, {"all-linear"}};
  if (config.lora && !dice.one_in(4)) config.lora->base_dtype = BaseDType::nf4;
}

inline void draw_tuning(Dice& dice, Config& config) {
  if (config.lora) {
    config.lora->dropout = dice.among({0.0, 0.2});
    if (dice.one_in(2)) config.lora->also_train = {dice.among({"lm_head.weight", "*.0.*norm*"})};
    if (config.model.type == "gpt2" && !config.lora->also_train.empty()) config.lora->also_train = {"*.bias"};
  }
  if (dice.one_in(3)) config.dpo.emplace();
  config.data.pairs = config.dpo.has_value();
}

enum class Over : std::uint8_t { data_and_pipeline, all_axes, all_axes_and_savings };

/// A job that can be planned, with every setting drawn from the seed. It has up to 64 ranks, before [parallel].
inline RandomJob random_job(std::uint64_t seed, Over axes = Over::data_and_pipeline,
                            void (*adjust)(Config&) = nullptr) {
  Dice dice{.seed = mix(seed, 0x10bU)};
  const int stages = dice.among({1, 1, 2, 2, 2, 3, 3, 4, 5, 8});
  const int replicas = dice.one_in(8) ? dice.between(1, 64 / stages) : dice.among({1, 2, 3, 4, 4, 6});
  const auto schedule =
      dice.among({Schedule::one_f_one_b, Schedule::gpipe, Schedule::interleaved, Schedule::zero_bubble});
  const int chunks = schedule == Schedule::interleaved ? dice.between(2, stages > 3 ? 2 : 3) : 1;
  const int blocks = (stages * chunks) + dice.between(0, 2);

  Config made = config(dice.between(0, 3), stages, dice.between(1, dice.one_in(4) ? 9 : 4));
  draw_model(dice, blocks, made);
  made.precision.dtype = dice.among({DType::f32, DType::bf16, DType::f16});
  made.compile = dice.one_in(5) ? CompileMode::off : CompileMode::standard;
  made.activation_checkpointing =
      dice.among({CheckpointingMode::none, CheckpointingMode::selective, CheckpointingMode::full});
  made.pipeline.schedule = schedule;
  made.pipeline.chunks = chunks;
  made.pipeline.partition =
      dice.among({Partition::balanced, Partition::parameters, Partition::uniform, Partition::listed});
  if (made.pipeline.partition == Partition::listed) {
    made.pipeline.blocks_per_stage.assign(stages, chunks);
    made.pipeline.blocks_per_stage[dice.between(0, stages - 1)] += blocks - (stages * chunks);
  }
  for (int size = dice.between(0, replicas); size > 0 && made.zero.shard_size == 0; --size) {
    if (replicas % size == 0) made.zero.shard_size = size;
  }
  made.zero.round_robin_gradients = dice.one_in(3);
  made.zero.overlap_comm = !dice.one_in(4);
  made.zero.contiguous_gradients = !dice.one_in(5);
  made.zero.reduce_bucket_size = dice.among<std::int64_t>({25'000'000, 25'000'000, 5000, 900});
  made.zero.prefetch_units = dice.between(0, 3);
  made.precision.main_grad = !dice.one_in(4);
  made.precision.reduce_dtype = dice.among({DType::f32, DType::f32, DType::bf16, DType::f16});
  made.optimizer.type = dice.one_in(4) ? OptimizerType::sgd : OptimizerType::adamw;
  made.optimizer.momentum = dice.one_in(2) ? 0.9 : 0.0;

  if (axes == Over::all_axes_and_savings) draw_savings(dice, made);
  if (axes == Over::all_axes || (axes == Over::all_axes_and_savings && dice.one_in(2))) draw_parallel(dice, made);
  if (has_experts(made.model) && made.compile != CompileMode::off) {
    const int sharing = (made.zero.shard_size > 0 ? made.zero.shard_size : replicas) * made.parallel.context;
    made.parallel.expert = std::gcd(sharing, dice.among({1, 2, 3, 12, 12}));
  }
  if (axes != Over::data_and_pipeline) draw_tuning(dice, made);
  made.batch.global_size = made.batch.micro_size * made.batch.accumulation_steps * replicas;
  if (adjust != nullptr) adjust(made);

  Problems problems;
  const Model model = build_model(made, {}, problems).value_or(Model{});
  problems.raise_if_any();
  CompileOptions options = compile_options(made, std::nullopt, 1);
  options.loss_chunk_tokens = dice.among({0, 5});
  return {made, model, compile(model, options), made.ranks_per_replica() * replicas};
}

}  // namespace zt::synthetic
