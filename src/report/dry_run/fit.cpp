#include "report/dry_run/fit.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <map>

#include "config/load.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

constexpr std::int64_t cannot_be_planned = std::numeric_limits<std::int64_t>::max();

struct Variant {
  int stages = 1;
  Schedule schedule = Schedule::one_f_one_b;
  int zero_stage = 0;
  CheckpointingMode checkpointing = CheckpointingMode::none;
  std::int64_t micro_size = 1;
  int shard_size = 0;

  auto operator<=>(const Variant&) const = default;
};

Variant variant_of(const Config& config) {
  return {config.pipeline.stages,          config.pipeline.schedule, config.zero.stage,
          config.activation_checkpointing, config.batch.micro_size,  config.zero.shard_size};
}

/// The search leaves [parallel] as it is, so it has so many ranks to deal out.
int free_ranks(const Config& config) { return world_size_of(config) / config.parallel.size(); }

std::int64_t rows_per_rank(const Config& config, int stages) {
  return config.batch.global_size / (free_ranks(config) / stages);
}

Config with_variant(const Config& original, const Variant& variant) {
  Config config = original;
  config.pipeline.stages = variant.stages;
  config.pipeline.schedule = variant.schedule;
  config.zero.stage = variant.zero_stage;
  config.zero.shard_size = variant.shard_size;
  config.activation_checkpointing = variant.checkpointing;
  config.batch.micro_size = variant.micro_size;
  config.batch.accumulation_steps = rows_per_rank(original, variant.stages) / variant.micro_size;
  if (variant.stages != original.pipeline.stages && config.pipeline.partition == Partition::listed) {
    config.pipeline.partition = Partition::balanced;
    config.pipeline.blocks_per_stage.clear();
  }
  return config;
}

/// Adds the variants of one pipeline that give up speed for memory.
void add_variants(const Config& config, int stages, Schedule schedule, std::vector<Variant>& variants) {
  const std::int64_t rows = rows_per_rank(config, stages);
  const bool shards = stages < free_ranks(config) || config.parallel.context > 1;
  const bool groups_divide = config.zero.shard_size > 0 && free_ranks(config) / stages % config.zero.shard_size == 0;
  // With few blocks or ranks, a high stage's buffers can outweigh what it shards.
  const int lowest_stage =
      shards && stages == config.pipeline.stages ? std::min(config.zero.stage, 1) : config.zero.stage;
  const int highest_stage = shards ? 3 : config.zero.stage;
  for (std::int64_t micro_batches = 1; micro_batches <= std::min(rows, most_micro_batches); ++micro_batches) {
    if (rows % micro_batches != 0 || rows / micro_batches > config.batch.micro_size) continue;
    for (int zero_stage = lowest_stage; zero_stage <= highest_stage; ++zero_stage) {
      for (const auto mode : {CheckpointingMode::none, CheckpointingMode::selective, CheckpointingMode::full}) {
        const bool runs_as_full = mode == CheckpointingMode::selective && config.compile == CompileMode::off;
        if (mode < config.activation_checkpointing || (runs_as_full && mode != config.activation_checkpointing))
          continue;
        variants.push_back({stages, schedule, zero_stage, mode, rows / micro_batches});
        if (groups_divide)
          variants.push_back({stages, schedule, zero_stage, mode, rows / micro_batches, config.zero.shard_size});
      }
    }
  }
}

std::vector<Variant> variants_of(const Config& config) {
  const int world_size = free_ranks(config);
  std::vector<Variant> variants;
  for (int stages = 1; stages <= std::min(world_size, most_pipeline_stages); ++stages) {
    if (world_size % stages != 0 || config.batch.global_size % (world_size / stages) != 0) continue;
    if (world_size / stages * config.parallel.context % config.parallel.expert != 0) continue;
    add_variants(config, stages, config.pipeline.schedule, variants);
    if (config.pipeline.schedule != Schedule::one_f_one_b)
      add_variants(config, stages, Schedule::one_f_one_b, variants);
  }
  return variants;
}

/// The time that a variant adds to a step, as a share of plain compute. It only has to put variants in order, and
/// every change adds to it, so that none is advised without need.
double added_time(const Config& config, const Variant& variant) {
  // What a micro-batch costs whatever its size, in tokens' worth of compute: reading the weights, and by ZeRO stage
  // reducing the gradients and gathering the weights twice.
  constexpr std::array<double, 4> fixed_tokens{32, 32, 160, 416};
  constexpr std::array<double, 3> recomputed_share{0, 0.05, 0.33};
  constexpr double per_change = 0.01;
  const Variant now = variant_of(config);
  const auto idle_share = [&](const Variant& of) {
    return static_cast<double>((of.stages - 1) * of.micro_size) / static_cast<double>(rows_per_rank(config, of.stages));
  };
  const auto tokens = static_cast<double>(variant.micro_size * config.data.sequence_length);
  const double fixed = fixed_tokens.at(std::max(variant.zero_stage, now.zero_stage));
  const double fixed_share = fixed / (tokens + fixed);
  return fixed_share + recomputed_share.at(static_cast<std::size_t>(variant.checkpointing)) +
         std::max(idle_share(variant) - idle_share(now), 0.0) +
         (per_change * std::abs(variant.zero_stage - now.zero_stage)) +
         (variant.stages != now.stages ? 10 * per_change : 0) + (variant.schedule != now.schedule ? per_change : 0) +
         (variant.micro_size != now.micro_size ? per_change : 0) +
         (variant.shard_size != now.shard_size ? 20 * per_change : 0);
}

std::vector<std::string> sets_for(const Config& from, const Config& to) {
  std::vector<std::string> sets;
  const auto set = [&](bool needed, const std::string& key) {
    if (needed) sets.push_back(key + '=' + value_text(to, key));
  };
  set(to.zero.stage != from.zero.stage, "zero.stage");
  set(to.zero.shard_size != from.zero.shard_size, "zero.shard_size");
  set(to.activation_checkpointing != from.activation_checkpointing, "activation_checkpointing.mode");
  set(to.pipeline.stages != from.pipeline.stages, "pipeline.stages");
  set(to.pipeline.schedule != from.pipeline.schedule, "pipeline.schedule");
  set(to.pipeline.partition != from.pipeline.partition, "pipeline.partition");
  if (to.batch.micro_size != from.batch.micro_size || to.pipeline.stages != from.pipeline.stages) {
    // The sizes that end up given must agree with each other, and be enough to keep the global size.
    set(to.batch.micro_size != from.batch.micro_size || !from.is_set("batch.micro_size"), "batch.micro_size");
    set(from.is_set("batch.accumulation_steps") || !from.is_set("batch.global_size"), "batch.accumulation_steps");
  }
  return sets;
}

std::int64_t need_if_planned(const MemoryNeed& need, const Config& config) {
  try {
    return need(config);
  } catch (const InputError&) {
    return cannot_be_planned;
  }
}

/// A bound that is quick to plan: a step of only as many micro-batches as fill the pipeline.
std::int64_t least_need(const Config& original, const Variant& variant, const MemoryNeed& need) {
  Config config = with_variant(original, variant);
  BatchConfig& batch = config.batch;
  const std::int64_t micro_batches = std::min(batch.accumulation_steps, std::int64_t{2} * variant.stages);
  batch.global_size = batch.global_size / batch.accumulation_steps * micro_batches;
  batch.accumulation_steps = micro_batches;
  return need_if_planned(need, config);
}

}  // namespace

FitSearch find_fit(const Config& config, std::int64_t budget_bytes, const MemoryNeed& need) {
  std::vector<Variant> variants = variants_of(config);
  std::ranges::stable_sort(variants, {}, [&](const Variant& variant) { return added_time(config, variant); });
  FitSearch search{.least_bytes = cannot_be_planned};
  std::map<Variant, std::int64_t> bounds;
  const auto bound_of = [&](const Variant& variant) {
    if (!bounds.contains(variant)) bounds[variant] = least_need(config, variant, need);
    return bounds.at(variant);
  };
  for (const Variant& variant : variants) {
    // Where one row at a time is too much, one plan rules out every micro size.
    Variant one_row = variant;
    one_row.micro_size = 1;
    std::int64_t bytes = bound_of(one_row);
    if (bytes <= budget_bytes) bytes = bound_of(variant);
    if (bytes <= budget_bytes) bytes = need_if_planned(need, with_variant(config, variant));
    search.least_bytes = std::min(search.least_bytes, bytes);
    if (bytes > budget_bytes) continue;
    Config changed = with_variant(config, variant);
    search.cheapest = {.config = changed, .sets = sets_for(config, changed), .bytes = bytes};
    break;
  }
  return search;
}

std::string fit_advice(const Config& config, bool has_experts, const FitSearch& search) {
  if (search.cheapest) {
    return fmt::format("the cheapest change that fits at the same global batch needs {}:\n  --set {}",
                       format_bytes(search.cheapest->bytes), fmt::join(search.cheapest->sets, " --set "));
  }
  std::vector<std::string_view> ways{"more devices", "a shorter data.sequence_length"};
  if (free_ranks(config) > 1) ways.emplace_back("a larger parallel.tensor or parallel.context");
  if (has_experts && config.parallel.expert < free_ranks(config))
    ways.emplace(ways.begin(), "a larger parallel.expert");
  if (config.precision.dtype == DType::f32) {
    ways.emplace_back("a 16-bit precision.dtype");
  } else if (config.precision.main_grad) {
    ways.emplace_back("precision.main_grad = false");
  }
  if (!config.lora && !config.model.from.empty()) ways.emplace_back("[lora]");
  if (config.lora && config.lora->base_dtype != BaseDType::nf4) ways.emplace_back(R"(lora.base_dtype = "nf4")");
  if (config.offload.optimizer != Tier::disk || config.offload.weights == Tier::device) ways.emplace_back("[offload]");
  return fmt::format(
      "no ZeRO stage, checkpointing mode, micro size or pipeline fits on these ranks, where the leanest needs at least "
      "{}; use {} or a smaller model",
      format_bytes(search.least_bytes), fmt::join(ways, ", "));
}

}  // namespace zt
