#include "engine/starting_model.hpp"

#include <algorithm>
#include <set>

#include "config/field.hpp"
#include "config/load.hpp"
#include "data/tokenizer.hpp"
#include "graph/lora.hpp"
#include "support/folders.hpp"

namespace zt {
namespace {

/// A model that starts at random must end its text as the run's tokenizer does, not as its family's first model did.
void imply_token_ids(const Config& config, Implied& implied) {
  try {
    const Tokenizer tokenizer = open_tokenizer(config.data, {});
    if (const auto bos = tokenizer.bos()) implied.token_ids["bos_token_id"] = *bos;
    if (const auto eos = tokenizer.eos()) implied.token_ids["eos_token_id"] = *eos;
  } catch (const InputError&) {
    // Token files need no tokenizer, and for text open_data says what is wrong with it.
    return;
  }
}

Implied implied_by(const Config& config, const ModelSource& source) {
  Implied implied;
  if (source.folder.empty()) imply_token_ids(config, implied);
  if (!source.adapter.empty()) {
    const Adapter adapter(source.adapter);
    implied.least_vocab_size = adapter.vocab_size();
    implied.untied = adapter.unties();
  }
  if (config.data.new_tokens.empty()) return implied;
  const Tokenizer tokenizer = open_tokenizer(config.data, source.tokenizer);
  if (tokenizer.is_bytes()) {
    throw InputError("{}: model.new_tokens cannot be added to bytes; set data.tokenizer to a tokenizer.json",
                     config.origin("model.new_tokens"));
  }
  for (const std::string& token : config.data.new_tokens) {
    implied.least_vocab_size =
        std::max<std::int64_t>(implied.least_vocab_size, tokenizer.added_token(token).value_or(0) + 1);
  }
  return implied;
}

/// The modules that the adapter has factors for: by their last names, if those choose no others.
std::vector<std::string> targets_of(const Adapter& adapter, const Model& bare) {
  const auto last_name = [](const std::string& module) { return module.substr(module.rfind('.') + 1); };
  std::vector<std::string> adapted;
  std::set<std::string> names;
  std::set<std::string> other_names;
  for (const std::string& module : linear_modules(bare)) {
    const bool has_factors = adapter.holds(module + std::string(down_suffix), weights_kind);
    if (has_factors) adapted.push_back(module);
    (has_factors ? names : other_names).insert(last_name(module));
  }
  const bool are_ambiguous =
      std::ranges::any_of(names, [&](const std::string& name) { return other_names.contains(name); });
  return are_ambiguous || other_names.contains("gate_up_proj") ? adapted : std::vector(names.begin(), names.end());
}

void adopt_adapter(Config& config, const StartingModel& start, Problems& problems) {
  Config without = config;
  without.lora.reset();
  without.model.freeze.clear();
  const std::optional<Model> bare = build_model(without, start.source.folder, problems, start.implied);
  if (!bare) return;
  const Adapter adapter(start.source.adapter, bare->files.experts_transposed);
  LoraConfig& lora = *config.lora;
  const auto require = [&](const std::string& key, auto& ours, auto theirs) {
    if (config.is_set(key) && ours != theirs) {
      problems.add(config.origin(key),
                   fmt::format("{} = {}, and the adapter in model.from has {}; leave the key out to go on with its "
                               "factors, or start from the merged model",
                               key, ours, theirs));
    }
    ours = theirs;
  };
  require("lora.rank", lora.rank, adapter.lora().rank);
  require("lora.alpha", lora.alpha, adapter.lora().alpha);
  if (!config.is_set("lora.dropout")) lora.dropout = adapter.lora().dropout;
  if (const std::vector<std::string> targets = targets_of(adapter, *bare);
      !config.is_set("lora.targets") && !targets.empty())
    lora.targets = targets;
  for (const Parameter& parameter : bare->parameters) {
    const std::string& name = parameter.parts.front().name;
    if (!config.is_set("lora.also_train") && !parameter.is_buffer && adapter.trains(name))
      lora.also_train.push_back(name);
  }
}

}  // namespace

std::optional<StartingModel> describe_start(Config& config, Fetch fetch, Problems& problems) {
  StartingModel start;
  const std::size_t earlier = problems.lines().size();
  try {
    if (!config.model.from.empty()) start.source = locate_source(config.model.from, fetch);
  } catch (const InputError& error) {
    problems.add(config.origin("model.from"), error.what());
    return std::nullopt;
  }
  try {
    start.implied = implied_by(config, start.source);
    if (config.lora && !start.source.adapter.empty()) adopt_adapter(config, start, problems);
    if (problems.lines().size() > earlier) return std::nullopt;
    std::optional<Model> model = build_model(config, start.source.folder, problems, start.implied);
    if (!model) return std::nullopt;
    start.model = std::move(*model);
  } catch (const InputError& error) {
    problems.add(error);
    return std::nullopt;
  }
  return start;
}

TrainedModel find_trained(const std::string& named, const Peers& peers) {
  const fs::path path = named;
  if (is_present(path / "config.json") || is_present(path / adapter_config_name)) return {fs::absolute(path).string()};
  if (is_present(path / "final" / "config.json")) return {fs::absolute(path / "final").string()};
  if (is_present(path / "checkpoints") || is_present(path / "manifest.json")) return {"", open_checkpoint(path, peers)};
  return {named};
}

void adopt_model(Config& config, const Checkpoint& checkpoint) {
  const Config saved = load_saved_config(checkpoint.run().config_toml, checkpoint.folder().string());
  config.model = saved.model;
  config.lora = saved.lora;
  config.data.tokenizer = saved.data.tokenizer;
  config.data.new_tokens = saved.data.new_tokens;
  const auto is_adopted = [](const auto& origin) {
    return origin.first.starts_with("model.") || origin.first.starts_with("lora.");
  };
  std::erase_if(config.origins, is_adopted);
  std::ranges::copy_if(saved.origins, std::inserter(config.origins, config.origins.end()), is_adopted);
}

}  // namespace zt
