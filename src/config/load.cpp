#include "config/load.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "config/checks.hpp"
#include "config/overrides.hpp"
#include "config/schema.hpp"
#include "support/files.hpp"
#include "support/text.hpp"
#include "support/wording.hpp"

namespace zt {
namespace {

using Kind = Datum::Kind;

constexpr std::int64_t largest_file_bytes = std::int64_t{4} << 20;
constexpr std::size_t most_settings = 1000;
constexpr std::int64_t most_ranks = 1'000'000;

struct Setting {
  std::string name;
  const Datum* value = nullptr;
};

void flatten(const Datum& table, const std::string& prefix, std::vector<Setting>& into) {
  for (const Datum& item : table.items) {
    const std::string name = prefix + toml_key(item.name);
    const bool whole = prefix == "model." || schema::find_key(schema::default_keys(), name) != nullptr;
    if (item.is(Kind::table) && !whole && (!item.items.empty() || schema::is_table(name))) {
      flatten(item, name + '.', into);
    } else {
      into.push_back({name, &item});
    }
  }
}

/// In the order of the file, and then those of the command line.
std::vector<Setting> settings_of(const Datum& document) {
  std::vector<Setting> settings;
  flatten(document, "", settings);
  std::ranges::stable_sort(settings, {}, [](const Setting& setting) {
    return setting.value->line == 0 ? std::numeric_limits<int>::max() : setting.value->line;
  });
  return settings;
}

std::string shown(const Datum& value) { return abridged(toml_text(value), 100); }

/// Names on the command line and of folders need not be UTF-8, and config.toml must be.
bool can_be_saved(const Datum& value) { return value.is(Kind::null) || parse_toml_value(toml_text(value)).has_value(); }

/// Turns the text "null" into JSON's null. False if there is a number that JSON cannot hold.
bool make_json(Datum& value) {
  if (value.is(Kind::text) && value.text == "null") value = {.name = value.name};
  return std::isfinite(value.number) && std::ranges::all_of(value.items, make_json);
}

void read_model_key(ConfigDraft& draft, const Setting& setting) {
  Datum value = *setting.value;
  if (make_json(value) && can_be_saved(value)) {
    draft.config.model.keys[setting.value->name] = json_text(value);
    return;
  }
  draft.refuse(setting.name, fmt::format("{} = {} is not valid; give a finite number, or text in UTF-8", setting.name,
                                         shown(*setting.value)));
}

void read_key(ConfigDraft& draft, const schema::Key& key, const Datum& value, const fs::path& folder) {
  if (!key.field.read(value, folder)) {
    const std::optional<std::string> near = closest(value.text, key.field.choices);
    draft.refuse(key.name, fmt::format("{} = {} is not valid; it must be {}{}", key.name, shown(value),
                                       key.field.expects, near ? fmt::format("; did you mean \"{}\"?", *near) : ""));
  } else if (!can_be_saved(key.field.write())) {
    draft.refuse(key.name,
                 fmt::format("{} = {} is not UTF-8; rename the file or folder", key.name, shown(key.field.write())));
  }
}

/// Returns the key that was probably meant.
std::string refuse_unknown(ConfigDraft& draft, const Setting& setting, const std::string& origin) {
  if (schema::is_table(setting.name)) {
    draft.problems.add(origin, not_a_table(setting.name, shown(*setting.value)));
    return first_key_in(setting.name);
  }
  const schema::Suggestion suggestion = schema::suggest_key(setting.name);
  draft.problems.add(origin, fmt::format("unknown key {}; {}", setting.name, suggestion.advice));
  return suggestion.key;
}

void read_document(ConfigDraft& draft, const Datum& document, const fs::path& folder) {
  Config& config = draft.config;
  if (document.find("lora") != nullptr) config.lora.emplace();
  if (document.find("dpo") != nullptr) config.dpo.emplace();
  config.data.pairs = config.dpo.has_value();
  const std::vector<schema::Key> keys = schema::keys_of(config);
  const std::vector<Setting> settings = settings_of(document);
  if (settings.size() > most_settings) {
    throw InputError("{}: it has {} keys, and the limit is {}; check that it is the file you meant", config.file,
                     settings.size(), most_settings);
  }
  std::vector<std::string> meant;
  for (const Setting& setting : settings) {
    const int line = setting.value->line;
    const std::string origin = line == 0 ? "--set" : fmt::format("{}:{}", config.file, line);
    if (const schema::Key* key = schema::find_key(keys, setting.name)) {
      config.origins[setting.name] = origin;
      read_key(draft, *key, *setting.value, line == 0 ? fs::current_path() : folder);
    } else if (schema::is_inline_model_key(setting.name)) {
      config.origins[setting.name] = origin;
      read_model_key(draft, setting);
    } else {
      meant.push_back(refuse_unknown(draft, setting, origin));
    }
  }
  for (const std::string& key : meant) {
    if (!key.empty() && !config.is_set(key)) draft.doubted.insert(key);
  }
}

/// Where the file's relative paths start. A config that comes through a pipe has no folder of its own.
fs::path folder_of(const fs::path& file) {
  std::error_code unreadable;
  const fs::file_status status = fs::status(file, unreadable);
  if (file == "/dev/stdin" || (fs::exists(status) && !fs::is_regular_file(status))) return fs::current_path();
  const fs::path folder = fs::absolute(file).parent_path();
  const fs::path resolved = fs::canonical(folder, unreadable);
  return unreadable ? folder : resolved;
}

/// Returns the number of ranks to check the job against.
int settle_ranks(ConfigDraft& draft, int world_size, int nodes) {
  LaunchConfig& launch = draft.config.launch;
  const std::int64_t ranks = world_size > 0 ? world_size : std::int64_t{nodes} * launch.nproc_per_node;
  if (ranks > most_ranks) {
    draft.refuse("launch.nproc_per_node",
                 fmt::format("the job has {} ranks, and the limit is {}; launch fewer", ranks, most_ranks));
  }
  if (ranks > most_ranks || (world_size == 0 && draft.doubted.contains("launch.nproc_per_node"))) {
    // Without the number of ranks, nothing can be said about the stages or the batch.
    draft.doubted.insert("pipeline.stages");
    return draft.config.ranks_per_replica();
  }
  launch.nproc_per_node = static_cast<int>(std::max<std::int64_t>(ranks / nodes, 1));
  return static_cast<int>(ranks);
}

bool suits_ranks(const Config& config, int ranks) {
  Problems problems;
  ConfigDraft trial{.config = config, .problems = problems};
  fit_to_ranks(trial, ranks);
  return problems.empty();
}

}  // namespace

Config load_config(const ConfigRequest& request, int world_size, Problems& problems) {
  return load_config_text(read_text(request.file, largest_file_bytes), request, world_size, problems);
}

Config load_config_text(std::string_view text, const ConfigRequest& request, int world_size, Problems& problems) {
  ConfigDraft draft{.config = {.file = request.file.string()}, .problems = problems};
  Config& config = draft.config;
  if (const std::size_t start = text.find_first_not_of(" \t\r\n"); start < text.size() && text[start] == '{') {
    throw InputError("{}: it is JSON, and a config is TOML; to convert DeepSpeed's, run: zerotrain import-deepspeed {}",
                     config.file, shell_word(config.file));
  }
  Datum document = parse_toml(text, config.file);
  apply_overrides(document, request, problems);
  read_document(draft, document, folder_of(request.file));
  check_keys(draft);

  const int ranks = settle_ranks(draft, world_size, request.nodes);
  const bool needs_another = request.layout_is_open && !suits_ranks(config, ranks);
  if (needs_another && config.batch.global_size > 0) {
    config.batch = {.global_size = config.batch.global_size};
  } else {
    fit_to_ranks(draft, ranks);
    if (needs_another)
      problems.add(
          config.file,
          "to get other layouts for these ranks, say how many rows a step has, as with --set batch.global_size=512");
  }
  config.data.sequence_length = std::max<std::int64_t>(config.data.sequence_length, 1);
  for (const std::string& key : draft.doubted) config.refused_tables.insert(schema::table_of(key));
  return std::move(config);
}

Config load_saved_config(std::string_view text, std::string_view where) {
  Problems problems;
  ConfigDraft draft{.config = {.file = std::string(where)}, .problems = problems};
  // Its paths are absolute, and with no folder to look in, a hub id stays one.
  read_document(draft, parse_toml(text, where), "/dev/null");
  check_keys(draft);
  for (const std::string key : {"batch.global_size", "batch.micro_size", "batch.accumulation_steps"}) {
    if (!draft.config.is_set(key))
      draft.refuse(key, key + " is missing, so this is not a resolved config; restore the file");
  }
  problems.raise_if_any();
  return std::move(draft.config);
}

int world_size_of(const Config& config) {
  const BatchConfig& batch = config.batch;
  return static_cast<int>(batch.global_size / (batch.micro_size * batch.accumulation_steps)) *
         config.ranks_per_replica();
}

}  // namespace zt
