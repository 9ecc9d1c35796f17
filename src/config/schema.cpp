#include "config/schema.hpp"

#include <algorithm>
#include <array>
#include <limits>

namespace zt::schema {
namespace {

constexpr OnResume must_match = OnResume::must_match;
constexpr OnResume may_differ = OnResume::may_differ;

constexpr int most_row_ranks = 1024;
constexpr std::int64_t most_steps = 1'000'000'000'000;
/// What a kernel takes as a float must fit one.
constexpr Interval not_negative{.low = 0, .high = 3.4e38};
constexpr Interval positive{.low = 0, .high = 3.4e38, .without_low = true};
constexpr Interval below_one{.low = 0, .high = 1, .without_high = true};
constexpr Interval share{.low = 0, .high = 1};

struct Keys {
  std::vector<Key> all;

  void add(std::string name, Field field, std::string_view help, OnResume on_resume = must_match, Idle idle = {}) {
    all.push_back({std::move(name), std::move(field), help, on_resume, idle});
  }
};

Idle without_validation(const Config& config) { return {!config.data.validates(), "without data.validation"}; }

void add_run(Keys& keys, Config& config) {
  RunConfig& run = config.run;
  keys.add("run.output_dir", path(run.output_dir), "The folder for metrics, checkpoints and the final model. Required.",
           may_differ);
  keys.add("run.steps", whole(run.steps, 1, most_steps), "Optimizer steps. This or run.epochs is required.",
           may_differ);
  keys.add("run.epochs", real(run.epochs, {.low = 0, .high = 1e6, .without_low = true}),
           "Passes over the data: ceil(epochs x samples / batch.global_size) steps.", may_differ);
  keys.add("run.seed", whole(run.seed, 0, std::numeric_limits<std::int64_t>::max()),
           "Decides the initial weights, the order of the data and dropout.");
  keys.add("run.device", choice(run.device, {"auto", "cpu", "cuda"}),
           "auto takes a GPU if there is one, and is an error where a GPU exists and CUDA does not work.", may_differ);
  keys.add("run.threads", whole(run.threads, 0, 4096), "Threads for each rank; 0 shares out this machine's cores.",
           may_differ);
  keys.add("run.eval_every", whole(run.eval_every, 0, most_steps),
           "Steps between validations; 0 for none but the one after the last step.", may_differ,
           without_validation(config));
  keys.add("run.eval_at_start", flag(run.eval_at_start), "Also validates the starting model, as step 0.", may_differ,
           without_validation(config));
  keys.add("run.patience", whole(run.patience, 0, most_steps),
           "Ends the run after this many validations in a row without a new best; 0 is never.", may_differ,
           {!config.data.validates() || run.eval_every == 0, "without data.validation and run.eval_every"});
  keys.add("run.deterministic", flag(run.deterministic),
           "The same bits from run to run on CUDA, at some cost in speed.", may_differ,
           {run.device == DeviceChoice::cpu, "on a CPU, where every run is deterministic"});
}

void add_model(Keys& keys, Config& config) {
  ModelConfig& model = config.model;
  keys.add("model.from", model_source(model.from),
           "A Hugging Face folder or hub id to start from, or a PEFT adapter's. A name that starts with ./ or / is "
           "always a path.");
  keys.add("model.type", word(model.type),
           "The architecture, such as llama, qwen3 or gpt2. Required without model.from; the weights then "
           "start at random, as in Transformers.");
  keys.add("model.freeze", words(model.freeze, true),
           "Globs over the names of parameters that do not train. A star crosses dots; no match is an error.");
  keys.add("model.new_tokens", words(config.data.new_tokens, true),
           "Added to the tokenizer. The embedding and the head grow as needed, by rows that start at the mean of the "
           "old ones.");
}

void add_data(Keys& keys, Config& config) {
  DataConfig& data = config.data;
  keys.add("data.train", data_sources(data.train, true),
           "Text, JSON, CSV, Parquet, Arrow or token files. Weights, on all entries or on none, are shares of the "
           "samples. Required.");
  keys.add("data.validation", data_sources(data.validation, false), "Files for the validation loss.", may_differ);
  keys.add("data.validation_split", real(data.validation_split, below_one),
           "In place of those files, this share of data.train is held out. It is chosen by content, so duplicates stay "
           "on one side.");
  keys.add("data.validation_samples", whole(data.validation_samples, 0, most_steps),
           "How many validation samples are scored; 0 is all.", may_differ, without_validation(config));
  keys.add("data.tokenizer", tokenizer_source(data.tokenizer, config.model.from),
           "bytes maps byte b to id b. With model.from, the default is the model's own tokenizer.");
  keys.add("data.token_dtype", choice(data.token_dtype, {"uint16", "uint32"}),
           "Of a .bin file without a header. It is uint16 unless given, and must be given for a vocabulary above "
           "65,536.");
  keys.add("data.pack", flag(data.pack), "Several prompt and answer examples in a row. They do not see each other.");
  keys.add("data.sequence_length", size(data.sequence_length, 10'000'000), "Tokens in a row. Required.");
  keys.add("data.shuffle", flag(data.shuffle), "A new order of samples in each epoch, from run.seed.");
  keys.add("data.separate_documents", flag(data.separate_documents),
           "No attention across the documents of a row, each of which starts at position 0.");
  constexpr auto columns = std::to_array<std::pair<const char*, std::string_view>>({
      {"text", "The file's name for a document."},
      {"prompt", "For a prompt that is joined to its completion as it is, or for a list of earlier turns."},
      {"completion", "For that completion."},
      {"instruction", "For a question that goes through the chat format."},
      {"input", "For the text that the question is about."},
      {"output", "For the answer."},
      {"reasoning", "For the thoughts before that answer. It is read only if it is named here."},
      {"history", "For earlier pairs of question and answer."},
      {"system", "For the system prompt."},
      {"messages", "For a conversation."},
      {"role", "For who speaks, within a turn."},
      {"content", "For what is said, within a turn."},
      {"tools", "For the definitions of tools."},
      {"chosen", "For the better answer of a pair."},
      {"rejected", "For the worse one."},
      {"input_ids", "For ready token ids."},
      {"labels", "For their labels."},
  });
  for (const auto& [ours, help] : columns)
    keys.add(std::string("data.columns.") + ours, column(data.columns, ours), help);
  keys.add("data.ignore_fields", words(data.ignore_fields, true),
           "Fields of records or of turns that are taken to be absent, and get no notice. A star stands for any text.");
  keys.add("data.special_tokens", choice(data.special_tokens, {"text", "tokens"}),
           "What a special token's spelling inside a message becomes.");
  keys.add("data.split_turns", flag(data.split_turns),
           "One example for each answer, after exactly the prompt that it gets when it is served.");
  keys.add("data.chat_template", path(data.chat_template),
           "A Jinja file to take the place of the model's chat template, in training and in the export.");
  for (const std::string role : {"system", "user", "assistant"}) {
    keys.add("data.chat." + role + ".prefix", role_text(data.chat, role, &RoleFormat::prefix),
             "The text before this role's turn, in place of the model's chat template.");
    keys.add("data.chat." + role + ".suffix", role_text(data.chat, role, &RoleFormat::suffix),
             "The text after this role's turn.");
  }
}

void add_batch(Keys& keys, BatchConfig& batch) {
  keys.add("batch.global_size", size(batch.global_size, most_global_rows), "Rows in an optimizer step, on all ranks.");
  keys.add("batch.micro_size", size(batch.micro_size, most_global_rows), "Rows that a rank computes at once.",
           may_differ);
  keys.add("batch.accumulation_steps", size(batch.accumulation_steps, most_micro_batches),
           "Micro-batches in a step, which are also the pipeline's.", may_differ);
}

void add_optimizer(Keys& keys, OptimizerConfig& optimizer) {
  const bool sgd = optimizer.type == OptimizerType::sgd;
  const Idle with_sgd{sgd, R"(with optimizer.type = "sgd")"};
  keys.add("optimizer.type", choice(optimizer.type, {"adamw", "sgd", "muon"}),
           "The arithmetic of torch.optim's AdamW, SGD or Muon. Muon takes the blocks' matrices, with steps of AdamW's "
           "size, and leaves the rest to AdamW.");
  keys.add("optimizer.lr", real(optimizer.lr, not_negative), "The learning rate at the end of warm-up.");
  keys.add("optimizer.betas", real_pair(optimizer.betas, below_one), "The decay rates of AdamW's two moments.",
           must_match, with_sgd);
  keys.add("optimizer.eps", real(optimizer.eps, {.low = 1e-30, .high = positive.high}), "Added to AdamW's denominator.",
           must_match, with_sgd);
  keys.add("optimizer.momentum", real(optimizer.momentum, below_one), "SGD's momentum.", must_match,
           {!sgd, R"(unless optimizer.type = "sgd")"});
  keys.add("optimizer.muon_momentum", real(optimizer.muon_momentum, below_one), "Muon's Nesterov momentum.", must_match,
           {optimizer.type != OptimizerType::muon, R"(unless optimizer.type = "muon")"});
  keys.add(
      "optimizer.state_dtype", choice(optimizer.state_dtype, {"fp32", "bf16"}),
      "Of the moments. bf16 is rounded at random, by the seed, the step and the element; master weights stay fp32.",
      may_differ, {sgd && optimizer.momentum == 0, "for SGD without momentum, which has no state"});
  keys.add("optimizer.weight_decay", real(optimizer.weight_decay, not_negative),
           "Applies to tensors of two or more dimensions.");
  keys.add("optimizer.max_grad_norm", real(optimizer.max_grad_norm, not_negative),
           "Clips the whole gradient as clip_grad_norm_ does; 0 turns it off.");
}

void add_lr_schedule(Keys& keys, LrScheduleConfig& schedule) {
  const bool constant = schedule.type == LrScheduleType::constant;
  const bool warms_up = schedule.warmup_steps > 0 || schedule.warmup_ratio.value_or(0) > 0;
  const Idle without_warmup{!warms_up, "without warm-up"};
  keys.add("lr_schedule.type", choice(schedule.type, {"constant", "linear", "cosine", "wsd"}),
           "After warm-up, at p = (s - W) / (T - W), the rate's height above min_lr is 1 - p (linear) or "
           "(1 + cos(pi p)) / 2 (cosine) of what it was. wsd stays flat, then falls linearly.");
  keys.add("lr_schedule.warmup_steps", whole(schedule.warmup_steps, 0, most_steps), "W. Step s <= W uses lr x s / W.");
  keys.add("lr_schedule.warmup_ratio", real(schedule.warmup_ratio, share),
           "W as a share of T, rounded up, in place of warmup_steps.");
  keys.add("lr_schedule.warmup_type", choice(schedule.warmup_type, {"linear", "log"}),
           "log rises as log(s) / log(W), which is DeepSpeed's default.", must_match, without_warmup);
  keys.add("lr_schedule.warmup_start_lr", real(schedule.warmup_start_lr, not_negative),
           "The rate that warm-up rises from.", must_match, without_warmup);
  keys.add("lr_schedule.min_lr", real(schedule.min_lr, not_negative), "The rate at step T and after it.", must_match,
           {constant, "in a constant schedule"});
  keys.add("lr_schedule.decay_ratio", real(schedule.decay_ratio, share), "The last share of T, over which wsd falls.",
           must_match, {schedule.type != LrScheduleType::wsd, R"(unless lr_schedule.type = "wsd")"});
  keys.add("lr_schedule.total_steps", whole(schedule.total_steps, 1, most_steps),
           "T. By default it is the run's first length, which a longer rerun does not change.", must_match,
           {constant && !schedule.warmup_ratio, "in a constant schedule without warmup_ratio"});
  keys.add("lr_schedule.start_step", whole(schedule.start_step, 0, most_steps),
           "The schedule begins after this step, as for annealing from a checkpoint: s and T then count from it, and "
           "total_steps stays the step at which it ends.",
           must_match, {constant && !warms_up, "in a constant schedule without warm-up"});
  keys.add("lr_schedule.deepspeed_timing", flag(schedule.deepspeed_timing),
           "Counts steps as DeepSpeed's schedulers do, which run one or two steps behind these formulas.", must_match,
           {constant && !warms_up, "in a constant schedule without warm-up"});
}

void add_zero(Keys& keys, ZeroConfig& zero, const OffloadConfig& offload) {
  const bool weights_by_unit = zero.stage == 3 || offload.weights != Tier::device;
  keys.add("zero.stage", whole(zero.stage, 0, 3),
           "What is sharded among data-parallel ranks: nothing (0), optimizer state (1), also gradients (2), also "
           "parameters (3).",
           may_differ);
  keys.add("zero.shard_size", whole(zero.shard_size, 0, 1 << 30),
           "How many data-parallel ranks share out one copy of the state, such as those of a node; 0 is all. Gradients "
           "cross between such groups once a step.",
           may_differ, {zero.stage == 0, "at ZeRO stage 0", true});
  keys.add("zero.round_robin_gradients", flag(zero.round_robin_gradients),
           "Deals whole tensors to their owners in turn. Otherwise each bucket is cut into equal slices.", may_differ,
           {zero.stage == 0 || weights_by_unit, "at ZeRO stages 0 and 3, or with offloaded weights", true});
  keys.add("zero.overlap_comm", flag(zero.overlap_comm),
           "Transfers run beside compute (at stages 0 and 1, in the last micro-batch). Otherwise each is awaited at "
           "once.",
           may_differ);
  keys.add("zero.contiguous_gradients", flag(zero.contiguous_gradients),
           "Gradients are written into flat buckets, one collective each. Otherwise each tensor has its own.",
           may_differ,
           {zero.stage <= 1 && offload.optimizer == Tier::device, "at ZeRO stages 0 and 1, which keep one flat buffer",
            true});
  keys.add("zero.reduce_bucket_size", whole(zero.reduce_bucket_size, 1, most_steps),
           "The most elements in one collective.", may_differ);
  keys.add("zero.prefetch_units", whole(zero.prefetch_units, 0, 1024),
           "How many units (the embedding, a block, the head) are gathered, or fetched from the host, ahead of the one "
           "that runs.",
           may_differ,
           {!weights_by_unit || !zero.overlap_comm, "below ZeRO stage 3, or without overlapping transfers", true});
}

void add_pipeline(Keys& keys, PipelineConfig& pipeline) {
  const bool interleaved = pipeline.schedule == Schedule::interleaved && pipeline.stages > 1;
  const Idle with_one_stage{pipeline.stages == 1, "with one pipeline stage"};
  keys.add("pipeline.stages", whole(pipeline.stages, 1, most_pipeline_stages),
           "Ranks that hold different blocks. The stages must divide the number of ranks.", may_differ);
  keys.add("pipeline.schedule", choice(pipeline.schedule, {"1f1b", "gpipe", "interleaved", "zero_bubble"}),
           "The order of the micro-batches' forward and backward passes.", may_differ, with_one_stage);
  keys.add("pipeline.chunks", whole(pipeline.chunks, 1, 1024), "Pieces of the model on each rank.", may_differ,
           {!interleaved, R"(unless pipeline.schedule = "interleaved", on two or more stages)", true});
  keys.add("pipeline.partition", partition(pipeline),
           "Evens out compute (the head's included), parameters or blocks, or lists the blocks of each stage.",
           may_differ, with_one_stage);
}

void add_parallel(Keys& keys, RowRanks& parallel) {
  keys.add(
      "parallel.tensor", whole(parallel.tensor, 1, most_row_ranks),
      "Ranks that share out each linear layer, the embedding and the head; between those, they share out the tokens.",
      may_differ);
  keys.add("parallel.context", whole(parallel.context, 1, most_row_ranks),
           "Ranks that share out a row's tokens, and in attention its heads. They also share out what ZeRO shards.",
           may_differ);
  keys.add("parallel.expert", whole(parallel.expert, 1, most_row_ranks),
           "Ranks that share out each layer's experts. They are some of the ranks that share out one state, so this "
           "must divide zero.shard_size x parallel.context.",
           may_differ);
}

void add_offload(Keys& keys, OffloadConfig& offload) {
  keys.add("offload.optimizer", choice(offload.optimizer, {"none", "host", "disk"}),
           "Where master weights and moments are kept. The host then holds the gradients, and takes the step.",
           may_differ);
  keys.add("offload.weights", choice(offload.weights, {"none", "host"}),
           "Each unit's weights are fetched from there for each use.", may_differ);
  keys.add("offload.activations", choice(offload.activations, {"none", "host"}),
           "What the forward pass keeps waits there for the backward pass.", may_differ);
  keys.add("offload.folder", path(offload.folder),
           "A folder on each node's own fast disk; by default run.output_dir. Nothing is left in it.", may_differ,
           {offload.optimizer != Tier::disk, R"(unless offload.optimizer = "disk")"});
}

void add_precision(Keys& keys, PrecisionConfig& precision) {
  const Idle unless_fp16{precision.dtype != DType::f16, R"(unless precision.dtype = "fp16")"};
  keys.add("precision.dtype", dtype(precision.dtype),
           "Of weights and activations. Master weights stay fp32; fp16 has a dynamic loss scale.", may_differ);
  keys.add("precision.products", choice(precision.products, {"dtype", "fp8"}),
           "fp8 rounds the operands of the blocks' linear layers in training, for GPUs from sm_89 on. It needs bf16.",
           may_differ);
  keys.add(
      "precision.tf32", flag(precision.tf32),
      "A GPU rounds the operands of fp32 products to 10 bits of mantissa, and multiplies them on its tensor cores.",
      may_differ, {precision.dtype != DType::f32, R"(unless precision.dtype = "fp32")"});
  keys.add("precision.main_grad", flag(precision.main_grad),
           "Micro-batch gradients accumulate in fp32. Otherwise they do in precision.dtype.", may_differ,
           {precision.dtype == DType::f32, R"(with precision.dtype = "fp32")"});
  keys.add("precision.reduce_dtype", dtype(precision.reduce_dtype),
           "Of gradients on the wire, whatever the two keys above say.", may_differ);
  keys.add("precision.initial_loss_scale", real(precision.initial_loss_scale, positive),
           "The loss scale of the first step.", may_differ, unless_fp16);
  keys.add("precision.loss_scale_window", whole(precision.loss_scale_window, 1, most_steps),
           "Steps without an overflow after which the loss scale doubles.", may_differ, unless_fp16);
}

void add_execution(Keys& keys, Config& config) {
  keys.add("compile.mode", choice(config.compile, {"off", "default", "reduce-overhead"}),
           "default runs fused kernels in one arena, reduce-overhead replays them as CUDA graphs, and off runs "
           "LibTorch's operators under autograd.",
           may_differ);
  keys.add(
      "activation_checkpointing.mode", choice(config.activation_checkpointing, {"none", "selective", "full"}),
      "selective keeps matrix products and attention, and full only each unit's input. The rest is computed again.",
      may_differ);
}

void add_checkpoint(Keys& keys, Config& config) {
  CheckpointConfig& checkpoint = config.checkpoint;
  keys.add("checkpoint.every", whole(checkpoint.every, 0, most_steps),
           "Steps between saves; 0 for none. A stop request and the last step always save.", may_differ);
  keys.add("checkpoint.every_minutes", real(checkpoint.every_minutes, {.low = 0, .high = 1e6}),
           "Minutes between saves; 0 for none.", may_differ);
  keys.add("checkpoint.keep", whole(checkpoint.keep, 0, 1'000'000'000), "How many checkpoints stay; 0 keeps all.",
           may_differ);
  keys.add("checkpoint.keep_best", flag(checkpoint.keep_best),
           "Keeps the model with the lowest validation loss in best/. Each new best saves a checkpoint.", may_differ,
           without_validation(config));
  keys.add("checkpoint.from", path(checkpoint.from),
           "A checkpoint to start from while run.output_dir has none of its own.", may_differ);
}

void add_lora(Keys& keys, LoraConfig& lora) {
  keys.add("lora.rank", whole(lora.rank, 1, 65'536), "The inner size of each pair of factors.");
  keys.add("lora.alpha", real(lora.alpha, positive), "The factors' product is scaled by alpha / rank.");
  keys.add("lora.targets", words(lora.targets, false),
           "The linear layers that get factors, by the end of their names.");
  keys.add("lora.dropout", real(lora.dropout, below_one),
           "On the input of each linear layer's factors. As in PEFT, those of routed experts have none.");
  keys.add("lora.also_train", words(lora.also_train, true),
           "Globs over the names of parameters that train in full, and go into the adapter.");
  keys.add("lora.base_dtype", choice(lora.base_dtype, {"dtype", "nf4"}),
           "nf4 keeps the blocks' frozen matrices in 4.5 bits an element (QLoRA), as bitsandbytes rounds them.");
}

void add_launch(Keys& keys, LaunchConfig& launch) {
  keys.add("launch.nproc_per_node", whole(launch.nproc_per_node, 1, 1'000'000),
           "Ranks to start on each machine, unless a flag or the environment says otherwise.", may_differ);
  keys.add("launch.timeout_seconds", real(launch.timeout_seconds, {.low = 0, .high = 1e7, .without_low = true}),
           "How long a rank may stall before the job ends.", may_differ);
}

}  // namespace

std::span<const TableHelp> tables() {
  static constexpr auto all = std::to_array<TableHelp>({
      {"run", "Where the run writes, how long it lasts and where it computes."},
      {"model",
       "Any other key here is a key of the architecture's config.json, such as hidden_size (for gpt2, n_embd), and "
       "overrides the one in model.from. The text \"null\" stands for JSON's null."},
      {"data", "What the model trains on."},
      {"batch",
       "global_size = micro_size x accumulation_steps x data-parallel ranks. Any two give the third; global_size or "
       "micro_size alone means no accumulation."},
      {"optimizer", "How the weights change in a step."},
      {"lr_schedule", "The learning rate of step s, counted from 1, with W steps of warm-up among T in all."},
      {"zero", "How state is shared out among data-parallel ranks. No key changes the result beyond rounding."},
      {"pipeline", "How the model's blocks are split among ranks. No key changes the result beyond rounding."},
      {"parallel",
       "How a row and a block are split: ranks = pipeline.stages x data-parallel x context x tensor. No key changes "
       "the "
       "result beyond rounding."},
      {"offload", "What is kept off the device. No key changes the result beyond rounding."},
      {"experts", "For models with routed experts."},
      {"precision", "Number formats."},
      {"compile", "How each unit of the model runs."},
      {"activation_checkpointing", "Trades compute for memory."},
      {"checkpoint", "When the run is saved."},
      {"lora", "Trains low-rank factors beside frozen weights. It is off unless the table is present."},
      {"dpo", "Trains on pairs of a chosen and a rejected answer. It is off unless the table is present."},
      {"launch", "How ranks start. Flags win over the file."},
  });
  return all;
}

std::vector<Key> keys_of(Config& config) {
  Keys keys;
  add_run(keys, config);
  add_model(keys, config);
  add_data(keys, config);
  add_batch(keys, config.batch);
  add_optimizer(keys, config.optimizer);
  add_lr_schedule(keys, config.lr_schedule);
  add_zero(keys, config.zero, config.offload);
  add_pipeline(keys, config.pipeline);
  add_parallel(keys, config.parallel);
  add_offload(keys, config.offload);
  keys.add(
      "experts.balance_weight", real(config.experts.balance_weight, not_negative),
      "The weight in the gradient of the loss that evens out the experts' load. It is no part of the logged loss.");
  add_precision(keys, config.precision);
  add_execution(keys, config);
  add_checkpoint(keys, config);
  if (config.lora) add_lora(keys, *config.lora);
  if (config.dpo) {
    keys.add("dpo.beta", real(config.dpo->beta, positive),
             "A pair's loss is -log sigmoid(beta x its margin over the starting model's). A larger one stays nearer to "
             "that model.");
  }
  add_launch(keys, config.launch);
  return std::move(keys.all);
}

const std::vector<Key>& default_keys() {
  struct Defaults {
    Config config{.lora = LoraConfig{}, .dpo = DpoConfig{}};
    std::vector<Key> keys = keys_of(config);
  };
  static const Defaults defaults;
  return defaults.keys;
}

const Key* find_key(const std::vector<Key>& keys, std::string_view name) {
  const auto found = std::ranges::find(keys, name, &Key::name);
  return found == keys.end() ? nullptr : &*found;
}

bool is_table(std::string_view name) {
  const std::string start = std::string(name) + '.';
  return std::ranges::any_of(default_keys(), [&](const Key& key) { return key.name.starts_with(start); });
}

std::string table_of(std::string_view name) { return std::string(name.substr(0, name.find('.'))); }

bool is_inline_model_key(std::string_view name) {
  return name.starts_with("model.") && find_key(default_keys(), name) == nullptr;
}

}  // namespace zt::schema
