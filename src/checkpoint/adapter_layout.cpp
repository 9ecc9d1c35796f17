#include "checkpoint/adapter_layout.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "checkpoint/adapter.hpp"
#include "checkpoint/json_values.hpp"
#include "checkpoint/low_rank.hpp"

namespace zt {
namespace {

std::string parent_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

struct Layouter {
  const Checkpoint& checkpoint;
  const LoraConfig& lora;
  bool for_old_peft;
  std::vector<AdapterTensor> tensors;
  std::vector<std::string> modules;     ///< The linear layers that have factors.
  std::vector<std::string> parameters;  ///< Likewise the weights of experts.
  std::set<std::string> modules_to_save;

  /// PEFT wraps the experts' module once for each of its weights that has factors, the first innermost.
  void add_factor(const SavedTensor& factor) {
    const std::string weight = factor.name.substr(0, factor.name.size() - down_suffix.size());
    const bool of_experts = factor.shape.size() == 3;
    if (factor.name.ends_with(down_suffix)) (of_experts ? parameters : modules).push_back(weight);
    if (!of_experts) return tensors.push_back({&factor, std::string(peft_prefix) + factor.name, factor.shape});
    const std::string module = parent_of(weight);
    const bool inner = !weight.ends_with("down_proj") &&
                       checkpoint.find(fmt::format("{}.down_proj{}", module, down_suffix)) != nullptr;
    const bool second = factor.name.ends_with(up_suffix) != for_old_peft;
    const std::int64_t ranks = factor.shape[0] * factor.shape[1];
    tensors.push_back(
        {&factor,
         fmt::format("{}{}{}{}", peft_prefix, module, inner ? ".base_layer" : "", second ? up_suffix : down_suffix),
         second ? Shape{factor.shape[2], ranks} : Shape{ranks, factor.shape[2]}, second});
  }

  void add_once(const SavedTensor& tensor, const std::string& name) {
    const std::string full = std::string(peft_prefix) + name;
    if (std::ranges::count(tensors, full, &AdapterTensor::name) == 0) tensors.push_back({&tensor, full, tensor.shape});
  }

  /// A trained module that has only a weight and a bias is one of modules_to_save. PEFT loads any other tensor
  /// straight into the base.
  void add_whole(const SavedTensor& tensor) {
    const std::string module = parent_of(tensor.name);
    std::vector<const SavedTensor*> within;
    for (const SavedTensor& other : checkpoint.manifest().tensors) {
      if (other.name.starts_with(module + '.')) within.push_back(&other);
    }
    const bool is_plain = std::ranges::all_of(within, [&](const SavedTensor* other) {
      return other->name == module + ".weight" || other->name == module + ".bias";
    });
    const bool is_tied = is_embedding_name(tensor.name) && checkpoint.find(std::string(head_name)) == nullptr;
    const bool trains = std::ranges::any_of(lora.also_train, [&](const std::string& glob) {
      return ::fnmatch(glob.c_str(), tensor.name.c_str(), 0) == 0 ||
             (is_tied && glob.find("lm_head") != std::string::npos);
    });
    if (is_plain && trains) {
      modules_to_save.insert(module);
      for (const SavedTensor* other : within) add_once(*other, other->name);
      // PEFT trains and loads a copy, to which the head would not be tied.
      if (is_tied) modules_to_save.insert("lm_head");
      if (is_tied) add_once(tensor, std::string(head_name));
      return;
    }
    std::string path = module;
    const auto wrappers = std::ranges::count(modules, module) + std::ranges::count(parameters, module, parent_of);
    for (std::int64_t i = 0; i < wrappers; ++i) path += ".base_layer";
    add_once(tensor, path + tensor.name.substr(module.size()));
  }

  [[nodiscard]] std::string config(bool transposed) const {
    const RunDescription& run = checkpoint.run();
    // PEFT matches targets against the ends of names. Where ours mean something else, the modules are spelled out.
    // So are they where other parts of the model have modules of the same names.
    const bool targets_carry_over =
        parameters.empty() && lora.also_train.empty() &&
        !parse_json(run.model_config, "the checkpoint's model_config").contains("text_config") &&
        std::ranges::all_of(modules, [&](const std::string& module) {
          return std::ranges::any_of(lora.targets,
                                     [&](const std::string& end) { return ("." + module).ends_with("." + end); });
        });
    Json json = Json::object();
    json["peft_type"] = "LORA";
    json["task_type"] = "CAUSAL_LM";
    json["base_model_name_or_path"] = run.model_from.empty() ? Json() : Json(run.model_from);
    json["r"] = lora.rank;
    const bool whole = std::abs(lora.alpha) < 1e9 && lora.alpha == std::floor(lora.alpha);
    json["lora_alpha"] = whole ? Json(static_cast<std::int64_t>(lora.alpha)) : Json(lora.alpha);
    // PEFT refuses dropout beside factors of experts.
    json["lora_dropout"] = parameters.empty() ? lora.dropout : 0.0;
    json["target_modules"] = targets_carry_over ? lora.targets : modules;
    if (!parameters.empty()) json["target_parameters"] = parameters;
    if (!modules_to_save.empty()) json["modules_to_save"] = modules_to_save;
    if (for_old_peft) json["peft_version"] = "0.18.0";
    json["fan_in_fan_out"] = transposed;
    json["bias"] = "none";
    json["inference_mode"] = true;
    return format_json(json, 2) + "\n";
  }
};

}  // namespace

AdapterLayout lay_out_adapter(const Checkpoint& checkpoint, const LoraConfig& lora, bool transposed,
                              bool for_old_peft) {
  Layouter layouter{checkpoint, lora, for_old_peft};
  for (const SavedTensor& tensor : checkpoint.manifest().tensors) {
    if (tensor.adapter) layouter.add_factor(tensor);
  }
  for (const SavedTensor& tensor : checkpoint.manifest().tensors) {
    if (tensor.with_adapter) layouter.add_whole(tensor);
  }
  return {layouter.tensors, layouter.config(transposed), !layouter.parameters.empty()};
}

std::vector<float> as_second_factor(const Checkpoint& checkpoint, const SavedTensor& factor) {
  const std::int64_t experts = factor.shape.front();
  std::vector<float> all(experts * factor.shape[1] * factor.shape[2]);
  for (std::int64_t expert = 0; expert < experts; ++expert) {
    const std::vector<float> own = read_matrix(checkpoint, factor.name, expert, true);
    for (std::int64_t i = 0; i < std::ssize(own); ++i) all[(i * experts) + expert] = own[i];
  }
  return all;
}

}  // namespace zt
