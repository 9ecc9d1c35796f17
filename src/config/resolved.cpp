// What is said about a loaded config: its notices, its text, and how it differs from another.

#include <algorithm>

#include "config/load.hpp"
#include "config/schema.hpp"

namespace zt {
namespace {

using Kind = Datum::Kind;

/// A key and its value, the model's inline keys included.
struct Entry {
  std::string name;
  Datum value;
  schema::OnResume on_resume = schema::OnResume::must_match;
  schema::Idle idle;
  bool worth_a_notice = false;  ///< If the user sets it to this value.
};

std::vector<Entry> entries_of(Config config) {
  std::vector<Entry> entries;
  for (const schema::Key& key : schema::keys_of(config)) {
    Datum value = key.field.write();
    // A ratio stands in for the steps.
    if (key.name == "lr_schedule.warmup_steps" && config.lr_schedule.warmup_ratio) value = {};
    const bool is_default = same(value, schema::find_key(schema::default_keys(), key.name)->field.write());
    entries.push_back(
        {key.name, value, key.on_resume, key.idle, key.idle.now && (key.idle.notice_default || !is_default)});
    if (key.name != "model.type") continue;
    for (const auto& [name, json] : config.model.keys) {
      const Datum inline_value = parse_json_datum(json, config.file);
      entries.push_back(
          {"model." + toml_key(name), inline_value.is(Kind::null) ? Datum::of_text("null") : inline_value});
    }
  }
  return entries;
}

Entry entry_named(const std::vector<Entry>& entries, const std::string& name) {
  const auto found = std::ranges::find(entries, name, &Entry::name);
  return found == entries.end() ? Entry{.name = name} : *found;
}

std::string shown(const Entry& entry) { return entry.value.is(Kind::null) ? "not set" : toml_text(entry.value); }

bool covers(const std::vector<std::string>& names, const std::string& key) {
  return std::ranges::any_of(names,
                             [&](const std::string& name) { return key == name || key.starts_with(name + '.'); });
}

/// `saved` with the paths of `now` wherever they have moved along with output_dir, as in a project that moves whole.
Config moved_like(Config saved, const Config& now) {
  namespace fs = std::filesystem;
  const auto follow = [&](auto& was, const auto& is) {
    const fs::path from_output = fs::path(was).lexically_relative(saved.run.output_dir);
    if (!from_output.empty() && from_output == fs::path(is).lexically_relative(now.run.output_dir)) was = is;
  };
  follow(saved.model.from, now.model.from);
  follow(saved.data.tokenizer, now.data.tokenizer);
  follow(saved.data.chat_template, now.data.chat_template);
  for (std::size_t i = 0; i < std::min(saved.data.train.size(), now.data.train.size()); ++i) {
    follow(saved.data.train[i].path, now.data.train[i].path);
  }
  return saved;
}

bool asks_for_sharding(const Config& config) {
  const ZeroConfig& zero = config.zero;
  return zero.stage >= 2 || zero.round_robin_gradients || zero.reduce_bucket_size != ZeroConfig{}.reduce_bucket_size ||
         config.precision.reduce_dtype != DType::f32;
}

}  // namespace

std::vector<std::string> config_notices(const Config& config, int world_size) {
  std::vector<std::string> notices;
  for (const Entry& entry : entries_of(config)) {
    if (!entry.worth_a_notice || !config.is_set(entry.name)) continue;
    notices.push_back(fmt::format("{} has no effect {}", entry.name, entry.idle.when));
  }
  if (world_size == config.pipeline.stages * config.parallel.tensor && asks_for_sharding(config)) {
    notices.push_back(
        fmt::format("with one data-parallel rank, ZeRO stage {} has nothing to shard or reduce; add ranks "
                    "with --nproc-per-node",
                    config.zero.stage));
  }
  const int shards = config.zero.stage > 0 ? config.zero.shard_size : 0;
  const int per_node = config.launch.nproc_per_node;
  const int group = shards * config.parallel.size();
  if (shards > 0 && per_node % group != 0 && group % per_node != 0) {
    notices.push_back(
        fmt::format("zero.shard_size = {} makes groups that straddle nodes of {} ranks; a divisor or a multiple of {} "
                    "sends less between them",
                    shards, per_node, ceil_div(per_node, config.parallel.size())));
  }
  if (world_size > per_node && per_node % config.parallel.tensor != 0) {
    notices.push_back(
        fmt::format("parallel.tensor = {} makes groups that straddle nodes of {} ranks, and every block then waits "
                    "for the network; take a divisor of {}",
                    config.parallel.tensor, per_node, per_node));
  }
  if (config.compile == CompileMode::off && config.pipeline.schedule == Schedule::zero_bubble) {
    notices.emplace_back(R"(pipeline.schedule = "zero_bubble" runs as "1f1b" under compile.mode = "off")");
  }
  if (config.compile == CompileMode::off && config.activation_checkpointing == CheckpointingMode::selective) {
    notices.emplace_back(R"(activation_checkpointing.mode = "selective" runs as "full" under compile.mode = "off")");
  }
  if (config.compile == CompileMode::off && config.offload.activations != Tier::device &&
      config.activation_checkpointing == CheckpointingMode::none) {
    notices.emplace_back(R"(offload.activations runs with full checkpointing under compile.mode = "off")");
  }
  return notices;
}

std::string describe_zero(const Config& config) {
  const ZeroConfig& zero = config.zero;
  return fmt::format("ZeRO-{}{}", zero.stage,
                     zero.stage > 0 && zero.shard_size > 0 ? fmt::format(" in groups of {}", zero.shard_size) : "");
}

std::string describe_parallel(const Config& config) {
  const RowRanks& ranks = config.parallel;
  return (ranks.context > 1 ? fmt::format(" x {} context", ranks.context) : "") +
         (ranks.tensor > 1 ? fmt::format(" x {} tensor", ranks.tensor) : "") +
         (ranks.expert > 1 ? fmt::format(", experts over {}", ranks.expert) : "");
}

std::string describe_offload(const Config& config) {
  std::string text;
  for (const auto& [what, tier] :
       {std::pair("optimizer", config.offload.optimizer), std::pair("weights", config.offload.weights),
        std::pair("activations", config.offload.activations)}) {
    if (tier != Tier::device) text += fmt::format(", {} on {}", what, tier == Tier::host ? "the host" : "disk");
  }
  return text;
}

std::string describe_formats(const Config& config) {
  return fmt::format("{}{}{}", name_of(config.precision.dtype),
                     config.precision.products == Products::fp8 ? " with fp8 products" : "",
                     config.lora && config.lora->base_dtype == BaseDType::nf4 ? " on an NF4 base" : "");
}

std::string to_toml(const Config& config) {
  std::string text;
  std::string table;
  for (const Entry& entry : entries_of(config)) {
    if (entry.value.is(Kind::null) || (entry.worth_a_notice && !config.is_set(entry.name))) continue;
    if (table != schema::table_of(entry.name)) {
      table = schema::table_of(entry.name);
      text += fmt::format("{}[{}]\n", text.empty() ? "" : "\n", table);
    }
    text += fmt::format("{} = {}\n", entry.name.substr(table.size() + 1), toml_text(entry.value));
  }
  return text;
}

std::string value_text(const Config& config, const std::string& key) {
  const Entry entry = entry_named(entries_of(config), key);
  return entry.value.is(Kind::text) ? entry.value.text : shown(entry);
}

std::vector<Change> resume_conflicts(const Config& saved, const Config& now, const std::vector<std::string>& allowed) {
  const std::vector<Entry> before = entries_of(moved_like(saved, now));
  const std::vector<Entry> after = entries_of(now);
  std::vector<std::string> names;
  for (const std::vector<Entry>* entries : {&before, &after}) {
    for (const Entry& entry : *entries) {
      if (std::ranges::find(names, entry.name) == names.end()) names.push_back(entry.name);
    }
  }
  std::vector<Change> changes;
  for (const std::string& name : names) {
    const Entry was = entry_named(before, name);
    const Entry is = entry_named(after, name);
    // A key that is idle on one side only follows another key, whose change is the one to report.
    if (is.on_resume == schema::OnResume::may_differ || was.idle.now || is.idle.now) continue;
    if (same(was.value, is.value) || covers(allowed, name)) continue;
    if (name == "lr_schedule.total_steps" && is.value.is(Kind::null)) continue;
    changes.push_back({name, shown(was), shown(is)});
  }
  return changes;
}

void check_allowed_changes(const std::vector<std::string>& names, Problems& problems) {
  for (const std::string& name : names) {
    if (schema::is_table(name) || schema::is_inline_model_key(name)) continue;
    if (schema::find_key(schema::default_keys(), name) != nullptr) continue;
    problems.add("--allow-change", fmt::format("unknown key {}; {}", name, schema::suggest_key(name).advice));
  }
}

}  // namespace zt
