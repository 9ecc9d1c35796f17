#include "config/deepspeed/import.hpp"

#include <cmath>
#include <map>

#include "config/deepspeed/conversion.hpp"
#include "config/deepspeed/loose_json.hpp"
#include "config/schema.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

void convert_batch(Conversion& job) {
  job.carry("train_batch_size", "batch.global_size");
  job.carry("train_micro_batch_size_per_gpu", "batch.micro_size");
  job.carry("gradient_accumulation_steps", "batch.accumulation_steps");
}

void convert_adam(Conversion& job, bool named_adamw) {
  const bool decoupled = job.take_flag("optimizer.params.adam_w_mode", "optimizer.type").value_or(true) || named_adamw;
  const bool from_torch = job.take_flag("optimizer.params.torch_adam", "optimizer.weight_decay").value_or(false);
  job.carry_or("optimizer.params.betas", "optimizer.betas",
               Datum::of_list({Datum::of_number(0.9), Datum::of_number(0.999)}));
  job.carry_or("optimizer.params.eps", "optimizer.eps", Datum::of_number(1e-8));
  job.carry_or("optimizer.params.weight_decay", "optimizer.weight_decay",
               Datum::of_number(from_torch && decoupled ? 0.01 : 0));
  job.take_if_same("optimizer.params.bias_correction", Datum::of_boolean(true));
  job.take_if_same("optimizer.params.amsgrad", Datum::of_boolean(false));
  if (decoupled || job.config().optimizer.weight_decay == 0) return;
  job.drop("optimizer.params.adam_w_mode", "there is no Adam with an L2 penalty; this is Adam without one");
  job.drop("optimizer.params.weight_decay", "it is an L2 penalty there; optimizer.weight_decay is decoupled");
  job.set("optimizer.weight_decay", Datum::of_number(0), "the JSON's is an L2 penalty, and this is not");
}

void convert_optimizer(Conversion& job) {
  const Datum* type = job.take("optimizer.type");
  if (type == nullptr) {
    job.drop_rest_of("optimizer", "DeepSpeed ignores it without optimizer.type");
    return;
  }
  const std::string name = lower_case(type->text);
  job.set("optimizer.type", Datum::of_text(name == "sgd" ? "sgd" : "adamw"));
  job.carry_or("optimizer.params.lr", "optimizer.lr", Datum::of_number(1e-3));
  if (name == "sgd") {
    job.carry("optimizer.params.momentum", "optimizer.momentum");
    job.carry_or("optimizer.params.weight_decay", "optimizer.weight_decay", Datum::of_number(0));
    job.take_if_same("optimizer.params.nesterov", Datum::of_boolean(false));
    job.take_if_same("optimizer.params.dampening", Datum::of_number(0));
  } else if (name.find("adam") != std::string::npos) {
    convert_adam(job, name.ends_with("adamw"));
  } else {
    job.carry_or("optimizer.params.weight_decay", "optimizer.weight_decay", Datum::of_number(0));
    job.drop_rest_of("optimizer", "it belongs to an optimizer that zerotrain does not have");
  }
  if (name != "sgd" && name != "adam" && name != "adamw") {
    job.drop(
        "optimizer.type",
        name == "muon"
            ? R"(AdamW takes its place; our optimizer.type = "muon" sizes its steps otherwise, so choose optimizer.lr anew)"
            : "there are only AdamW, SGD and Muon; AdamW takes its place, so check optimizer.lr");
  }
  if (job.has("optimizer.weight_decay") && job.config().optimizer.weight_decay > 0) {
    job.set("optimizer.weight_decay", Datum::of_number(job.config().optimizer.weight_decay),
            "not on norms and biases, unlike DeepSpeed's");
  }
}

void convert_clipping(Conversion& job, std::vector<std::string>& notices) {
  // Early releases took it among the optimizer's parameters.
  const std::string old_name = "optimizer.params.max_grad_norm";
  if (job.find("gradient_clipping") == nullptr && job.carry(old_name, "optimizer.max_grad_norm")) return;
  job.drop(old_name, "gradient_clipping has taken its place");
  job.carry_or("gradient_clipping", "optimizer.max_grad_norm", Datum::of_number(1));
  if (job.find("gradient_clipping") != nullptr) return;
  notices.emplace_back(
      "without gradient_clipping, DeepSpeed 0.20 clips at 1, and so does this config; older releases did not clip, "
      "which is optimizer.max_grad_norm = 0");
}

/// WarmupCosineLR gives its rates as shares of the optimizer's.
void convert_ratio(Conversion& job, const std::string& theirs, const std::string& ours, double fallback) {
  const Datum* given = job.find(theirs);
  const std::optional<double> ratio = given != nullptr ? schema::as_number(*given) : fallback;
  if (!ratio) {
    job.carry(theirs, ours);  // Reports why it is no number.
  } else if (*ratio == 0) {
    job.take(theirs);
  } else if (job.has("optimizer.lr")) {
    job.carry_as(theirs, ours, Datum::of_number(tidy_number(*ratio * job.config().optimizer.lr)));
  } else {
    job.drop(theirs, fmt::format("it is a share of a rate that the JSON does not give; set {}", ours));
  }
}

/// WarmupLR and WarmupDecayLR give their own rates, and ignore the optimizer's.
void convert_rates(Conversion& job, bool decays, std::vector<std::string>& notices) {
  const std::string peak = "scheduler.params.warmup_max_lr";
  const double optimizer_lr = job.config().optimizer.lr;
  if (decays) {
    job.carry_or(peak, "optimizer.lr", Datum::of_number(1e-3));
  } else if (!job.carry(peak, "optimizer.lr") && job.find(peak) == nullptr && optimizer_lr != 1e-3) {
    notices.emplace_back(
        "without warmup_max_lr, DeepSpeed 0.20 warms up to the optimizer's rate, and so does this config; older "
        "releases warmed up to 0.001");
  }
  if (job.config().optimizer.lr != optimizer_lr && !job.is_auto("optimizer.params.lr")) {
    job.drop("optimizer.params.lr",
             fmt::format("the scheduler overrides it with its warmup_max_lr of {}", job.config().optimizer.lr));
  }
  if (job.carry("scheduler.params.warmup_min_lr", "lr_schedule.warmup_start_lr") && decays) {
    job.set("lr_schedule.min_lr", Datum::of_number(job.config().lr_schedule.warmup_start_lr));
  }
}

void convert_scheduler(Conversion& job, std::vector<std::string>& notices) {
  const std::map<std::string, std::string> types{
      {"warmuplr", "constant"}, {"warmupdecaylr", "linear"}, {"warmupcosinelr", "cosine"}};
  const Datum* name = job.take("scheduler.type");
  if (name == nullptr || !types.contains(lower_case(name->text))) {
    job.drop("scheduler.type", "only WarmupLR, WarmupDecayLR and WarmupCosineLR carry over; see [lr_schedule]");
    job.drop_rest_of("scheduler", "its scheduler does not carry over, so the rate is constant");
    return;
  }
  const std::string& type = types.at(lower_case(name->text));
  job.set("lr_schedule.type", Datum::of_text(type));
  job.carry_or("scheduler.params.warmup_num_steps", "lr_schedule.warmup_steps", Datum::of_integer(1000));
  if (job.has("lr_schedule.warmup_steps") && job.config().lr_schedule.warmup_steps < 2) {
    job.set("lr_schedule.warmup_steps", Datum::of_integer(2), "the fewest that DeepSpeed takes");
  }
  job.carry_or("scheduler.params.warmup_type", "lr_schedule.warmup_type", Datum::of_text("log"));
  if (type != "constant") job.carry("scheduler.params.total_num_steps", "lr_schedule.total_steps");
  if (type == "cosine") {
    convert_ratio(job, "scheduler.params.warmup_min_ratio", "lr_schedule.warmup_start_lr", 0);
    convert_ratio(job, "scheduler.params.cos_min_ratio", "lr_schedule.min_lr", 1e-4);
  } else {
    convert_rates(job, type == "linear", notices);
  }
  job.take_if_same("scheduler.params.last_batch_iteration", Datum::of_integer(-1));
  job.set("lr_schedule.deepspeed_timing", Datum::of_boolean(true), "its schedulers run a step or two behind");
}

void convert_zero(Conversion& job) {
  job.set("zero.stage", Datum::of_integer(0), Conversion::their_default);
  // Before there were stages, it was a switch.
  if (const Datum* bare = job.find("zero_optimization")) {
    const std::optional<bool> on = schema::as_flag(*bare);
    job.carry_as("zero_optimization", "zero.stage", on ? Datum::of_integer(*on ? 1 : 0) : *bare);
  }
  for (const std::string key :
       {"stage", "round_robin_gradients", "overlap_comm", "contiguous_gradients", "reduce_bucket_size"}) {
    job.carry("zero_optimization." + key, "zero." + key);
  }
  const std::string mics = "zero_optimization.mics_shard_size";
  const std::string hpz = "zero_optimization.zero_hpz_partition_size";
  // Up to these sizes they are off.
  for (const auto& [key, off] : {std::pair(mics, 0), std::pair(hpz, 1)}) {
    const Datum* size = job.find(key);
    if (size == nullptr) continue;
    if (schema::as_whole(*size).value_or(off + 1) <= off) {
      job.take(key);
    } else if (job.config().zero.stage != 3 || job.has("zero.shard_size")) {
      job.drop(key, "it has no effect below stage 3, or beside mics_shard_size; see zero.shard_size");
    } else if (job.carry(key, "zero.shard_size") && key == hpz) {
      job.drop(key,
               "zero.shard_size keeps gathers within such groups too, but each group also holds all optimizer state; 0 "
               "needs less memory");
    }
  }
  for (const std::string key : {"stage3_prefetch_bucket_size", "prefetch_bucket_size"}) {
    const Datum* size = job.find("zero_optimization." + key);
    if (size != nullptr && schema::as_whole(*size) == 0) job.carry("zero_optimization." + key, "zero.prefetch_units");
  }
}

void convert_offload(Conversion& job) {
  const auto convert = [&](const std::string& table, std::initializer_list<const char*> old_names,
                           const std::string& ours) {
    for (const char* name : old_names) {
      if (job.take_flag(std::string("zero_optimization.") + name, ours).value_or(false))
        job.set(ours, Datum::of_text("host"));
    }
    const std::string key = "zero_optimization." + table + ".device";
    const Datum* device = job.find(key);
    if (device == nullptr) return;
    const std::string name = lower_case(device->text);
    const bool to_disk = name == "nvme" && ours == "offload.optimizer";
    if (name == "none") {
      job.take(key);
    } else {
      job.carry_as(key, ours, name == "cpu" || name == "nvme" ? Datum::of_text(to_disk ? "disk" : "host") : *device);
    }
    if (to_disk) job.carry("zero_optimization." + table + ".nvme_path", "offload.folder");
    if (name == "nvme" && !to_disk)
      job.drop(key, "weights go no further than the host's memory, and there they are now");
  };
  convert("offload_optimizer", {"cpu_offload"}, "offload.optimizer");
  convert("offload_param", {"cpu_offload_param", "cpu_offload_params"}, "offload.weights");
  if (job.take_flag("activation_checkpointing.cpu_checkpointing", "offload.activations").value_or(false))
    job.set("offload.activations", Datum::of_text("host"));
}

void convert_parallelism(Conversion& job) {
  job.take_if_same("tensor_parallel.autotp_size", Datum::of_integer(0));
  if (const Datum* size = job.find("tensor_parallel.autotp_size"); size != nullptr && schema::as_whole(*size) != 0)
    job.carry("tensor_parallel.autotp_size", "parallel.tensor");
  job.carry("sequence_parallel_size", "parallel.context");
  job.carry("pipeline.stages", "pipeline.stages");
  job.take_if_same("pipeline.partition", Datum::of_text("best"));
  if (const Datum* method = job.find("pipeline.partition"); method != nullptr && method->text != "best") {
    job.carry("pipeline.partition", "pipeline.partition");
  }
  const std::string interval = "pipeline.activation_checkpoint_interval";
  const std::int64_t layers = job.find(interval) != nullptr ? schema::as_whole(*job.find(interval)).value_or(-1) : -1;
  if (layers >= 0) job.take(interval);
  if (layers > 0) job.set("activation_checkpointing.mode", Datum::of_text("full"), "keeps each block's input");
}

void convert_loss_scale(Conversion& job) {
  const std::string ours = "precision.initial_loss_scale";
  if (const Datum* power = job.find("fp16.initial_scale_power")) {
    const std::optional<double> exponent = schema::as_number(*power);
    job.carry_as("fp16.initial_scale_power", ours, exponent ? Datum::of_number(std::exp2(*exponent)) : *power);
  }
  job.carry("fp16.loss_scale_window", "precision.loss_scale_window");
  const Datum* scale = job.take("fp16.loss_scale");
  if (scale != nullptr && schema::as_number(*scale) != 0 && job.carry("fp16.loss_scale", ours)) {
    job.drop("fp16.loss_scale", "the loss scale is always dynamic; it starts at this value");
  }
}

void convert_precision(Conversion& job) {
  std::string dtype;
  for (const std::string table : {"bf16", "bfloat16", "fp16"}) {
    const std::string named = table == "fp16" ? "fp16" : "bf16";
    if (!job.take_flag(table + ".enabled", fmt::format("precision.dtype = \"{}\" if it is on", named))
             .value_or(false)) {
      job.drop_rest_of(table, table + " is not switched on");
    } else if (dtype.empty() || dtype == named) {
      dtype = named;
    } else {
      job.drop("fp16.enabled", "bf16 is switched on too, and a run has one precision.dtype");
      job.drop_rest_of(table, "bf16 takes its place");
    }
  }
  const std::string accumulation = "data_types.grad_accum_dtype";
  if (!dtype.empty()) {
    job.set("precision.dtype", Datum::of_text(dtype));
    job.set("precision.main_grad", Datum::of_boolean(false), "DeepSpeed's default; true is more exact");
    job.set("precision.reduce_dtype", Datum::of_text(dtype), "DeepSpeed's default; \"fp32\" is more exact");
  }
  if (const Datum* value = job.take(accumulation)) {
    DType wanted = DType::f32;
    if (!schema::dtype(wanted).read(*value, {}) || (wanted != DType::f32 && wanted != job.config().precision.dtype)) {
      job.drop(accumulation, "gradients accumulate in fp32 or in precision.dtype; see precision.main_grad");
    } else if (!dtype.empty()) {
      job.set("precision.main_grad", Datum::of_boolean(wanted == DType::f32));
    }
  }
  if (job.take_flag("fp32_allreduce", "precision.reduce_dtype").value_or(false)) {
    job.set("precision.reduce_dtype", Datum::of_text("fp32"));
  }
  job.carry("communication_data_type", "precision.reduce_dtype");
  if (dtype == "fp16") convert_loss_scale(job);
}

std::string heading(const Conversion& job) {
  std::string missing = "[run], [model] and [data]";
  if (!job.has("batch.global_size") && !job.has("batch.micro_size")) missing += ", and a batch size";
  std::string text = toml_comment(
      fmt::format("Imported from DeepSpeed. To train, add {}. `zerotrain reference` lists every key.", missing));
  if (job.find("optimizer.type") != nullptr) return text;
  return text + toml_comment("The JSON names no optimizer, so this is AdamW with zerotrain's defaults.");
}

}  // namespace

DeepSpeedImport import_deepspeed(std::string_view json, std::string_view where) {
  const Datum root = parse_loose_json(json, where);
  Conversion job(root);
  DeepSpeedImport result;
  convert_batch(job);
  convert_optimizer(job);
  convert_clipping(job, result.notices);
  convert_scheduler(job, result.notices);
  convert_zero(job);
  convert_offload(job);
  convert_parallelism(job);
  convert_precision(job);
  result.toml = heading(job) + commented_toml(job.lines());
  result.not_carried = job.not_carried(where);
  return result;
}

}  // namespace zt
