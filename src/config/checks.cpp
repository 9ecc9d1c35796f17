#include "config/checks.hpp"

#include <algorithm>
#include <initializer_list>
#include <numeric>

#include "config/schema.hpp"
#include "support/text.hpp"
#include "support/wording.hpp"

namespace zt {
namespace {

using KeyNames = std::initializer_list<std::string>;

bool doubts(const ConfigDraft& draft, KeyNames keys) {
  return std::ranges::any_of(keys, [&](const std::string& key) { return draft.doubted.contains(key); });
}

void require_one_of(ConfigDraft& draft, KeyNames keys, std::string_view text) {
  if (doubts(draft, keys)) return;
  if (std::ranges::none_of(keys, [&](const std::string& key) { return draft.config.is_set(key); })) {
    draft.refuse(*keys.begin(), text);
  }
}

void refuse_both(ConfigDraft& draft, const std::string& first, const std::string& second) {
  if (!draft.config.is_set(first) || !draft.config.is_set(second)) return;
  draft.refuse(second,
               fmt::format("{} is set beside {} ({}); keep one of them", second, first, draft.config.origin(first)));
}

/// A slip in "from" or "type" looks like a key of the model's own, which nothing can check without them.
void require_model(ConfigDraft& draft) {
  const ModelConfig& model = draft.config.model;
  const std::vector<std::string> ours{"from", "type"};
  for (const auto& [name, value] : model.keys) {
    if (!model.from.empty() || !model.type.empty()) break;
    std::optional<std::string> meant = name == "model_type" ? "type" : closest(name, ours);
    if (name == "form" || name == "path" || name == "name" || name == "model_name_or_path") meant = "from";
    if (!meant) continue;
    draft.refuse("model." + name, fmt::format("unknown key model.{}; did you mean model.{}?", name, *meant));
    return;
  }
  require_one_of(draft, {"model.from", "model.type"},
                 R"(no model is given; set model.from to a Hugging Face folder or hub id, or model.type = "llama" )"
                 "with its sizes");
}

void check_weights(ConfigDraft& draft) {
  const std::vector<DataSource>& sources = draft.config.data.train;
  const auto weighs = [](const DataSource& source) { return source.weight.has_value(); };
  const auto bare = std::ranges::find_if_not(sources, weighs);
  if (bare == sources.end() || std::ranges::none_of(sources, weighs)) return;
  draft.refuse("data.train",
               fmt::format("data.train gives no weight for {}; give a weight to every entry or to none", bare->path));
}

void check_min_lr(ConfigDraft& draft) {
  const Config& config = draft.config;
  if (doubts(draft, {"optimizer.lr"}) || config.lr_schedule.type == LrScheduleType::constant) return;
  if (config.lr_schedule.min_lr <= config.optimizer.lr) return;
  draft.refuse("lr_schedule.min_lr", fmt::format("lr_schedule.min_lr = {} is above optimizer.lr = {}; it is the rate "
                                                 "that the schedule falls to, so lower it",
                                                 config.lr_schedule.min_lr, config.optimizer.lr));
}

void check_partition(ConfigDraft& draft) {
  const PipelineConfig& pipeline = draft.config.pipeline;
  if (pipeline.partition != Partition::listed) return;
  if (doubts(draft, {"pipeline.stages", "pipeline.schedule", "pipeline.chunks"})) return;
  const auto listed = std::ssize(pipeline.blocks_per_stage);
  const int chunks = pipeline.stages * (pipeline.schedule == Schedule::interleaved ? pipeline.chunks : 1);
  if (listed == pipeline.stages || listed == chunks) return;
  draft.refuse("pipeline.partition",
               fmt::format("pipeline.partition lists {} counts for pipeline.stages = {}; give one for each stage{}",
                           listed, pipeline.stages,
                           chunks > pipeline.stages ? fmt::format(", or for each of the {} chunks", chunks) : ""));
}

/// "6 or 12": the multiples of `step` around `value`.
std::string multiples_around(std::int64_t value, std::int64_t step) {
  const std::int64_t below = value / step * step;
  return below == 0 ? fmt::to_string(step) : fmt::format("{} or {}", below, below + step);
}

std::string ranks_text(int replicas) { return counted(replicas, "data-parallel rank"); }

void check_ranks(ConfigDraft& draft, int world_size) {
  const Config& config = draft.config;
  if (world_size % config.ranks_per_replica() == 0) return;
  std::string key;
  std::string factors;
  for (const auto& [name, size] :
       {std::pair("pipeline.stages", config.pipeline.stages), std::pair("parallel.context", config.parallel.context),
        std::pair("parallel.tensor", config.parallel.tensor)}) {
    if (size == 1) continue;
    factors += fmt::format("{}{} = {}", key.empty() ? "" : " x ", name, size);
    key = name;
  }
  draft.refuse(
      key, fmt::format("{} does not divide the {} of this job; launch {} ranks, with --nproc-per-node or "
                       "launch.nproc_per_node, or change {}",
                       factors, counted(world_size, "rank"), multiples_around(world_size, config.ranks_per_replica()),
                       config.parallel.size() == 1 ? "the stages" : "that"));
}

void check_parallel(ConfigDraft& draft) {
  const Config& config = draft.config;
  if (config.compile != CompileMode::off || config.parallel.size() * config.parallel.expert == 1) return;
  const char* key = config.parallel.tensor > 1 ? "parallel.tensor" : "parallel.context";
  if (config.parallel.size() == 1) key = "parallel.expert";
  draft.refuse(key,
               fmt::format(R"(compile.mode = "off" is the plain reference, and runs without {}; set that to 1, or )"
                           R"(compile.mode = "default")",
                           key));
}

void check_products(ConfigDraft& draft) {
  const PrecisionConfig& precision = draft.config.precision;
  if (precision.products != Products::fp8 || precision.dtype == DType::bf16 || doubts(draft, {"precision.dtype"}))
    return;
  draft.refuse("precision.products",
               fmt::format(R"(precision.products = "fp8" does not go with {}; set precision.dtype = "bf16")",
                           name_of(precision.dtype)));
}

void check_shard_size(ConfigDraft& draft, int replicas) {
  const ZeroConfig& zero = draft.config.zero;
  if (zero.stage == 0 || zero.shard_size == 0 || replicas % zero.shard_size == 0) return;
  int below = std::min(zero.shard_size, replicas);
  while (replicas % below != 0) --below;
  draft.refuse(
      "zero.shard_size",
      fmt::format("zero.shard_size = {} does not divide the {} of this job; {} would work, or 0 for all of them",
                  zero.shard_size, ranks_text(replicas), below));
}

void check_expert_ranks(ConfigDraft& draft, int replicas) {
  const Config& config = draft.config;
  const bool in_groups = config.zero.stage > 0 && config.zero.shard_size > 0;
  const int shards = in_groups ? config.zero.shard_size : replicas;
  const int ranks = shards * config.parallel.context;
  if (ranks % config.parallel.expert == 0) return;
  draft.refuse(
      "parallel.expert",
      fmt::format(
          "parallel.expert = {} does not divide {} x parallel.context {} = {}; {} would work, or launch more ranks",
          config.parallel.expert, in_groups ? fmt::format("zero.shard_size {}", shards) : ranks_text(replicas),
          config.parallel.context, ranks, std::gcd(ranks, config.parallel.expert)));
}

void check_product(ConfigDraft& draft, int replicas) {
  const BatchConfig& batch = draft.config.batch;
  // In double, since three sizes within their limits can still overflow.
  const double product = static_cast<double>(batch.micro_size * batch.accumulation_steps) * replicas;
  if (product == static_cast<double>(batch.global_size)) return;
  const bool divides = batch.global_size % (batch.micro_size * replicas) == 0;
  draft.refuse(
      "batch.global_size",
      fmt::format("batch.global_size = {} is not micro_size {} x accumulation_steps {} x {} = {:.0f}; leave one "
                  "of the three out, such as with --unset batch.{}",
                  batch.global_size, batch.micro_size, batch.accumulation_steps, ranks_text(replicas), product,
                  divides ? "accumulation_steps" : "global_size"));
}

void divide_global_size(ConfigDraft& draft, int replicas) {
  BatchConfig& batch = draft.config.batch;
  const bool micro_given = batch.micro_size > 0;
  const std::int64_t given = std::max<std::int64_t>(1, micro_given ? batch.micro_size : batch.accumulation_steps);
  if (batch.global_size % (given * replicas) == 0) {
    (micro_given ? batch.micro_size : batch.accumulation_steps) = given;
    (micro_given ? batch.accumulation_steps : batch.micro_size) = batch.global_size / (given * replicas);
    return;
  }
  std::string factor;
  if (micro_given || batch.accumulation_steps > 0) {
    factor = fmt::format("{} {} x ", micro_given ? "micro_size" : "accumulation_steps", given);
  }
  draft.refuse("batch.global_size",
               fmt::format("batch.global_size = {} is not a multiple of {}{}; {} would work", batch.global_size, factor,
                           ranks_text(replicas), multiples_around(batch.global_size, given * replicas)));
}

void check_batch_limits(ConfigDraft& draft, int replicas) {
  BatchConfig& batch = draft.config.batch;
  const std::int64_t length = draft.config.data.sequence_length;
  if (batch.accumulation_steps > most_micro_batches) {
    draft.refuse("batch.global_size",
                 fmt::format("batch.global_size = {} takes {} micro-batches of {}, and the limit is {}; lower it, or "
                             "raise batch.micro_size",
                             batch.global_size, batch.accumulation_steps, batch.micro_size, most_micro_batches));
  } else if (batch.micro_size * length > schema::most_micro_batch_tokens) {
    draft.refuse(draft.config.is_set("batch.micro_size") ? "batch.micro_size" : "batch.global_size",
                 fmt::format("a micro-batch of {} rows x {} tokens is above the limit of {} tokens; lower "
                             "batch.micro_size or data.sequence_length",
                             batch.micro_size, length, schema::most_micro_batch_tokens));
  } else if (batch.micro_size * batch.accumulation_steps > schema::most_global_rows / replicas) {
    draft.refuse("batch.micro_size", fmt::format("micro_size {} x accumulation_steps {} x {} is above the limit of {} "
                                                 "rows in a step; lower one of them",
                                                 batch.micro_size, batch.accumulation_steps, ranks_text(replicas),
                                                 schema::most_global_rows));
  } else {
    batch.global_size = batch.micro_size * batch.accumulation_steps * replicas;
  }
}

}  // namespace

void check_keys(ConfigDraft& draft) {
  require_one_of(
      draft, {"run.output_dir"},
      R"(run.output_dir is missing; add a folder for the run under [run], such as output_dir = "runs/demo")");
  require_one_of(draft, {"run.steps", "run.epochs"},
                 "the run has no length; set run.steps or run.epochs, such as steps = 100 under [run]");
  require_model(draft);
  require_one_of(draft, {"data.train"},
                 R"(data.train is missing; list the files under [data], such as train = ["corpus/*.txt"])");
  require_one_of(draft, {"data.sequence_length"},
                 "data.sequence_length is missing; add it under [data], such as sequence_length = 256");
  require_one_of(
      draft, {"batch.global_size", "batch.micro_size"},
      "the batch has no size; set batch.global_size or batch.micro_size, such as micro_size = 2 under [batch]");
  refuse_both(draft, "run.steps", "run.epochs");
  refuse_both(draft, "lr_schedule.warmup_steps", "lr_schedule.warmup_ratio");
  if (!draft.config.data.chat.empty() && draft.config.is_set("data.chat_template")) {
    draft.refuse("data.chat_template", "data.chat_template is set beside [data.chat]; keep one of them");
  }
  if (!draft.config.data.validation.empty() && draft.config.data.validation_split > 0)
    refuse_both(draft, "data.validation", "data.validation_split");
  check_weights(draft);
  check_min_lr(draft);
  check_partition(draft);
  check_parallel(draft);
  check_products(draft);
}

void fit_to_ranks(ConfigDraft& draft, int world_size) {
  BatchConfig& batch = draft.config.batch;
  check_ranks(draft, world_size);
  const bool ranks_in_doubt = doubts(draft, {"pipeline.stages", "parallel.context", "parallel.tensor"});
  const auto in_doubt = [&] {
    return ranks_in_doubt || doubts(draft, {"batch.global_size", "batch.micro_size", "batch.accumulation_steps"});
  };
  const int replicas = world_size / draft.config.ranks_per_replica();
  if (!ranks_in_doubt && !doubts(draft, {"zero.stage"})) check_shard_size(draft, replicas);
  if (!ranks_in_doubt && !doubts(draft, {"zero.stage", "zero.shard_size"})) check_expert_ranks(draft, replicas);
  if (!in_doubt()) {
    if (batch.global_size == 0) {
      batch.accumulation_steps = std::max<std::int64_t>(batch.accumulation_steps, 1);
    } else if (batch.micro_size > 0 && batch.accumulation_steps > 0) {
      check_product(draft, replicas);
    } else {
      divide_global_size(draft, replicas);
    }
  }
  if (!in_doubt()) check_batch_limits(draft, replicas);
  if (in_doubt()) {
    draft.doubted.insert("batch.global_size");
    batch = {.global_size = std::max(replicas, 1), .micro_size = 1, .accumulation_steps = 1};
  }
}

}  // namespace zt
