#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "config/deepspeed/import.hpp"
#include "config/schema.hpp"
#include "support/text.hpp"

namespace zt::schema {
namespace {

/// A key of another trainer, by the end of its dotted name, and ours for the same thing.
struct ForeignKey {
  std::string_view name;
  std::string_view ours;
  std::string_view value;  ///< Of ours, where the foreign key implies one.
};

constexpr auto deepspeed_keys = std::to_array<ForeignKey>({
    {"train_batch_size", "batch.global_size"},
    {"train_micro_batch_size_per_gpu", "batch.micro_size"},
    {"gradient_accumulation_steps", "batch.accumulation_steps"},
    {"gradient_clipping", "optimizer.max_grad_norm"},
    {"zero_optimization", "zero.stage"},
    {"zero_optimization.stage", "zero.stage"},
    {"stage3_prefetch_bucket_size", "zero.prefetch_units"},
    {"stage3_max_live_parameters", "zero.prefetch_units"},
    {"allgather_bucket_size", "zero.reduce_bucket_size"},
    {"bf16", "precision.dtype", "\"bf16\""},
    {"bf16.enabled", "precision.dtype", "\"bf16\""},
    {"bfloat16.enabled", "precision.dtype", "\"bf16\""},
    {"fp16", "precision.dtype", "\"fp16\""},
    {"fp16.enabled", "precision.dtype", "\"fp16\""},
    {"initial_scale_power", "precision.initial_loss_scale"},
    {"loss_scale", "precision.initial_loss_scale"},
    {"communication_data_type", "precision.reduce_dtype"},
    {"grad_accum_dtype", "precision.main_grad"},
    {"adam_w_mode", "optimizer.type"},
    {"scheduler.type", "lr_schedule.type"},
    {"warmup_num_steps", "lr_schedule.warmup_steps"},
    {"warmup_max_lr", "optimizer.lr"},
    {"warmup_min_lr", "lr_schedule.warmup_start_lr"},
    {"total_num_steps", "lr_schedule.total_steps"},
    {"cos_min_ratio", "lr_schedule.min_lr"},
    {"partition_activations", "activation_checkpointing.mode"},
    {"activation_checkpoint_interval", "activation_checkpointing.mode"},
    {"partition_method", "pipeline.partition"},
    {"num_stages", "pipeline.stages"},
});

/// Common names, Transformers' among them, that are no slip of the finger away from ours.
constexpr auto other_keys = std::to_array<ForeignKey>({
    {"learning_rate", "optimizer.lr"},
    {"max_steps", "run.steps"},
    {"num_train_epochs", "run.epochs"},
    {"batch_size", "batch.global_size"},
    {"global_batch_size", "batch.global_size"},
    {"micro_batch_size", "batch.micro_size"},
    {"per_device_train_batch_size", "batch.micro_size"},
    {"seq_len", "data.sequence_length"},
    {"max_length", "data.sequence_length"},
    {"gradient_checkpointing", "activation_checkpointing.mode"},
    {"lr_scheduler_type", "lr_schedule.type"},
    {"save_steps", "checkpoint.every"},
    {"eval_steps", "run.eval_every"},
    {"lora.r", "lora.rank"},
    {"load_in_4bit", "lora.base_dtype"},
    {"fp8", "precision.products"},
    {"lora_alpha", "lora.alpha"},
    {"lora_dropout", "lora.dropout"},
    {"modules_to_save", "lora.also_train"},
    {"val_set_size", "data.validation_split"},
    {"early_stopping_patience", "run.patience"},
    {"load_best_model_at_end", "checkpoint.keep_best"},
    {"target_modules", "lora.targets"},
});

const ForeignKey* find_foreign(std::span<const ForeignKey> keys, const std::string& name) {
  for (const ForeignKey& key : keys) {
    if (name == key.name || name.ends_with('.' + std::string(key.name))) return &key;
  }
  return nullptr;
}

std::string last_part(const std::string& name) { return name.substr(name.rfind('.') + 1); }

/// The likeliest of `names`, judged by the last part alone.
std::string closest_by_last_part(const std::string& unknown, const std::vector<std::string>& names) {
  std::vector<std::string> parts;
  parts.reserve(names.size());
  for (const std::string& name : names) parts.push_back(last_part(name));
  const std::optional<std::string> part = closest(last_part(unknown), parts);
  std::vector<std::string> matches;
  for (const std::string& name : names) {
    if (last_part(name) == part) matches.push_back(name);
  }
  return matches.empty() ? "" : closest(unknown, matches).value_or(matches.front());
}

std::string likeliest_key(const std::string& unknown) {
  if (const ForeignKey* other = find_foreign(other_keys, unknown)) return std::string(other->ours);
  std::vector<std::string> all;
  std::vector<std::string> siblings;
  for (const Key& key : default_keys()) {
    all.push_back(key.name);
    if (table_of(key.name) == table_of(unknown)) siblings.push_back(key.name);
  }
  const std::string sibling = closest_by_last_part(unknown, siblings);
  return sibling.empty() ? closest_by_last_part(unknown, all) : sibling;
}

std::string list_of_names(const std::string& table) {
  std::vector<std::string> names;
  if (!is_table(table)) {
    for (const TableHelp& known : tables()) names.emplace_back(known.name);
    if (const auto near = closest(table, names)) return fmt::format("did you mean the table [{}]?", *near);
    return fmt::format("remove it, or use one of the tables {}", fmt::join(names, ", "));
  }
  for (const Key& key : default_keys()) {
    if (table_of(key.name) == table) names.push_back(key.name.substr(table.size() + 1));
  }
  return fmt::format("remove it; [{}] takes {}", table, fmt::join(names, ", "));
}

}  // namespace

Suggestion suggest_key(const std::string& unknown) {
  if (const ForeignKey* foreign = find_foreign(deepspeed_keys, unknown)) {
    return {std::string(foreign->ours),
            fmt::format("it is DeepSpeed's, and ours is {}{}{} (zerotrain import-deepspeed converts a whole file)",
                        foreign->ours, foreign->value.empty() ? "" : " = ", foreign->value)};
  }
  if (unknown.find("offload") != std::string::npos && table_of(unknown) != "offload") {
    const char* ours = unknown.find("param") != std::string::npos ? "offload.weights" : "offload.optimizer";
    return {ours, fmt::format("offloading has a table of its own, as in {} = \"host\"", ours)};
  }
  std::string key = likeliest_key(unknown);
  // Some of our tables have the names of DeepSpeed's.
  const std::string foreign_part = is_table(table_of(unknown)) ? last_part(unknown) : unknown;
  if (const std::string_view reason = why_not_carried(foreign_part); key.empty() && !reason.empty()) {
    return {"", fmt::format("it is DeepSpeed's, so remove it: {}", reason)};
  }
  if (!key.empty()) return {key, fmt::format("did you mean {}?", key)};
  return {"", list_of_names(table_of(unknown) == "zero_optimization" ? "zero" : table_of(unknown))};
}

}  // namespace zt::schema
