#include "models/tuning.hpp"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "graph/lora.hpp"
#include "graph/ops/all.hpp"
#include "support/text.hpp"
#include "support/wording.hpp"

namespace zt {
namespace {

std::string describe_unmatched(const std::string& key, const std::string& pattern, const Model& model) {
  std::vector<std::string> names;
  for (const Parameter& parameter : model.parameters) names.push_back(parameter.parts.front().name);
  std::string hint = fmt::format("names look like {} and {}", names.front(), names.at(2));
  if (std::ranges::any_of(names, [&](const std::string& name) { return name.find(pattern) != std::string::npos; })) {
    hint = fmt::format("a glob must match a whole name, as \"*{}*\" would", pattern);
  } else if (pattern.find("lm_head") != std::string::npos && std::ranges::count(names, "lm_head.weight") == 0) {
    hint = fmt::format("the head is tied to {}, so freeze that", names.front());
  } else if (const std::optional<std::string> meant = closest(pattern, names)) {
    hint = fmt::format("did you mean {}?", *meant);
  }
  return fmt::format("{}: \"{}\" matches no parameter; {}", key, pattern, hint);
}

/// The parameters that a key's globs match. One that matches none is a problem.
std::vector<ParamId> matching(const Config& config, const std::string& key, const std::vector<std::string>& globs,
                              const Model& model, Problems& problems) {
  std::vector<ParamId> found;
  for (const std::string& glob : globs) {
    const std::size_t before = found.size();
    for (const ParamId id : model.parameters.ids()) {
      if (::fnmatch(glob.c_str(), model.parameters[id].parts.front().name.c_str(), 0) == 0) found.push_back(id);
    }
    if (found.size() == before) problems.add(config.origin(key), describe_unmatched(key, glob, model));
  }
  return found;
}

/// As in PEFT, a target is a module's path or the end of one.
bool is_target(const std::string& module, const std::string& target) {
  if (target == "all-linear") return module != "lm_head";
  if (module.ends_with(".experts.gate_up_proj") && (target == "gate_proj" || target == "up_proj")) return true;
  return module == target || module.ends_with("." + target);
}

void apply_lora(const Config& config, std::string_view usual_target, const LoraConfig& lora, Model& model,
                Problems& problems) {
  std::vector<std::string> targets = lora.targets;
  if (!usual_target.empty() && targets == LoraConfig().targets && !config.is_set("lora.targets"))
    targets = {std::string(usual_target)};
  const std::vector<std::string> modules = linear_modules(model);
  std::set<std::string> names;
  for (const std::string& module : modules) names.insert(module.substr(module.rfind('.') + 1));
  std::set<std::string> chosen;
  for (const std::string& target : targets) {
    const auto matches = [&](const std::string& module) { return is_target(module, target); };
    std::ranges::copy_if(modules, std::inserter(chosen, chosen.end()), matches);
    if (std::ranges::any_of(modules, matches)) continue;
    problems.add(config.origin("lora.targets"),
                 fmt::format("lora.targets: \"{}\" is no linear layer with a weight of its own; this model has {}",
                             target, fmt::join(names, ", ")));
  }
  if (targets.empty()) {
    problems.add(config.origin("lora.targets"),
                 fmt::format("lora.targets is empty; name some of {}", fmt::join(names, ", ")));
  }
  std::vector<std::string> globs = lora.also_train;
  // A tied head trains as the embedding.
  const auto is_head = [](const Parameter& parameter) { return parameter.parts.front().name == head_name; };
  for (std::string& glob : globs) {
    if (glob.find("lm_head") != std::string::npos && std::ranges::none_of(model.parameters, is_head))
      glob = model.files.embedding;
  }
  const std::vector<ParamId> in_full = matching(config, "lora.also_train", globs, model, problems);
  for (const ParamId id : in_full) {
    const std::string& name = model.parameters[id].parts.front().name;
    chosen.erase(name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : name);
  }
  if (chosen.empty() && !in_full.empty())
    problems.add(config.origin("lora.also_train"),
                 "lora.also_train leaves no layer for factors; narrow it, or remove [lora]");
  add_adapters(model, chosen, lora.rank, static_cast<float>(lora.alpha / lora.rank), static_cast<float>(lora.dropout));
  for (const ParamId id : in_full) {
    Parameter& parameter = model.parameters[id];
    parameter.trainable = parameter.parts.front().with_adapter = !parameter.is_buffer;
  }
  if (lora.dropout > 0 &&
      std::ranges::any_of(chosen, [](const std::string& name) { return name.find(".experts.") != std::string::npos; }))
    model.notices.emplace_back("lora.dropout leaves out the routed experts' factors, which have none in PEFT either");
}

bool has_dropout(const Model& model) {
  return std::ranges::any_of(model.units, [](const Unit& unit) {
    return std::ranges::any_of(unit.graph.nodes, [](const Node& node) {
      const auto* attention = node.op.as<op::Attention>();
      return node.op.as<op::Dropout>() != nullptr || (attention != nullptr && attention->mask.probability > 0);
    });
  });
}

}  // namespace

void choose_what_trains(const Config& config, std::string_view usual_target, Model& model, Problems& problems) {
  if (config.dpo && has_dropout(model)) {
    model.notices.emplace_back(
        "the model has dropout, and DPO holds it against scores without any, which adds noise to every pair; set its "
        "dropout keys under [model] to 0");
  }
  if (config.lora) apply_lora(config, usual_target, *config.lora, model, problems);
  for (const ParamId id : matching(config, "model.freeze", config.model.freeze, model, problems))
    model.parameters[id].trainable = false;
  if (!config.model.freeze.empty() && std::ranges::none_of(model.parameters, &Parameter::trainable)) {
    problems.add(config.origin("model.freeze"),
                 "model.freeze leaves no parameter to train; remove or narrow one of its globs");
  }
  if (config.dpo) train_on_pairs(model, static_cast<float>(config.dpo->beta));
}

}  // namespace zt
