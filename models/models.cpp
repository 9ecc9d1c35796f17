#include "models/models.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "models/families.hpp"
#include "models/tuning.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

std::vector<std::string> model_types() {
  std::vector<std::string> types;
  types.reserve(families.size());
  for (const Family* family : families) types.emplace_back(family->type);
  return types;
}

std::string as_json(std::string_view text) { return fmt::format("\"{}\"", text); }

const Family* family_named(const std::string& json) {
  const auto* found =
      std::ranges::find_if(families, [&](const Family* family) { return json == as_json(family->type); });
  if (found == families.end()) {
    found = std::ranges::find_if(families, [&](const Family* family) {
      return !family->whole.type.empty() && json == as_json(family->whole.type);
    });
  }
  return found == families.end() ? nullptr : *found;
}

/// "the nearest is qwen3, and the architectures are ..."
std::string list_families(const std::string& json) {
  const std::vector<std::string> types = model_types();
  const std::string name = json.substr(1, json.size() - 2);
  const auto shared = [&](const std::string& type) { return std::ranges::mismatch(type, name).in1 - type.begin(); };
  std::string nearest = std::ranges::max(types, {}, shared);
  if (shared(nearest) < 3) nearest = closest(name, types).value_or("");
  return fmt::format("{}the architectures are {}",
                     nearest.empty() ? "" : fmt::format("the nearest is {}, and ", nearest), fmt::join(types, ", "));
}

const Family* find_family(Settings& settings, Problems& problems) {
  const Config& config = settings.config();
  const std::string& asked = config.model.type;
  const bool inherited = settings.has("model_type");
  const std::string type = inherited ? settings.value_of("model_type") : as_json(asked);
  const Family* family = family_named(type);
  if (inherited && !asked.empty() && type != as_json(asked) &&
      (family == nullptr || family != family_named(as_json(asked)))) {
    problems.add(config.origin("model.type"), fmt::format("model.type = \"{}\" disagrees with {}; remove model.type",
                                                          asked, settings.show("model_type")));
    return nullptr;
  }
  if (family != nullptr) return family;
  if (inherited) {
    settings.complain({"model_type"},
                      fmt::format("{} is not supported; {}", settings.show("model_type"), list_families(type)));
  } else if (asked.empty()) {
    settings.complain(
        {}, fmt::format("nothing names the architecture; set model.type to one of {}", fmt::join(model_types(), ", ")));
  } else {
    problems.add(config.origin("model.type"),
                 fmt::format("model.type = {} is not supported; {}", type, list_families(type)));
  }
  return nullptr;
}

/// A classifier, or a class from the repository's own code, can share a family's model_type and compute otherwise.
void refuse_other_classes(Settings& settings, std::string_view architecture) {
  settings.pass_on({"architectures"});
  const std::string classes = lower_case(settings.value_of("architectures"));
  const auto is_listed = [&](const Family* other) {
    return std::ranges::any_of(
               std::array{other->architecture, other->whole.architecture},
               [&](std::string_view name) { return classes.find(as_json(lower_case(name))) != std::string::npos; }) ||
           classes.find(fmt::format("\"{}model\"", other->type)) != std::string::npos;
  };
  if (classes == "null" || classes == "[]" || std::ranges::any_of(families, is_listed)) return;
  settings.complain({"architectures"},
                    fmt::format("{} is not supported; if these weights are a {}'s, set model.architectures = [\"{}\"]",
                                settings.show("architectures"), architecture, architecture));
}

void refuse_other_arithmetic(Settings& settings) {
  const Json table = parse_json(settings.value_of("quantization_config"), "quantization_config");
  const Json method = table.is_object() ? table.value("quant_method", Json()) : Json();
  if (method != "mxfp4" && (method != "fp8" || table.value("weight_block_size", Json()).is_null())) {
    settings.refuse("quantization_config", "null",
                    "only fp8 in blocks and MXFP4 are widened as they load; use the unquantized model");
  }
  settings.refuse("pruned_heads", "{}", "every layer must have all of its heads");
  settings.refuse("is_encoder_decoder", "false", "only decoders are trained");
  settings.refuse("is_causal", "true", "attention is always causal");
  settings.pass_on({"model_type", "use_cache"});
}

/// Turns from a model that is more than a language model to that part of it, and returns the part's family.
const Family* enter_language_model(Settings& settings, const Whole& whole) {
  refuse_other_classes(settings, whole.architecture);
  refuse_other_arithmetic(settings);
  settings.enter_text_config(whole.tied_by_default);
  const Family* family =
      family_named(settings.has("model_type") ? settings.value_of("model_type") : as_json(whole.type));
  if (family != nullptr && family->whole.type == whole.type) return family;
  settings.complain({}, fmt::format("in text_config, {} is not supported as the language model of {}",
                                    settings.show("model_type"), whole.type));
  return nullptr;
}

std::string complete_config(Settings& settings, const Family& family) {
  const DType dtype = settings.config().precision.dtype;
  std::string dtype_name = "\"float32\"";
  if (dtype != DType::f32) dtype_name = dtype == DType::bf16 ? "\"bfloat16\"" : "\"float16\"";
  settings.record("model_type", fmt::format("\"{}\"", family.type));
  if (!settings.is_text_config()) settings.record("architectures", fmt::format("[\"{}\"]", family.architecture));
  settings.record("dtype", dtype_name);
  settings.record("torch_dtype", dtype_name);
  for (const char* key : Settings::keys_of_the_folder) settings.disinherit(key);
  return settings.json();
}

void apply_implied(const Implied& implied, Settings& settings) {
  for (const auto& [key, id] : implied.token_ids) {
    if (!settings.is_inline(key)) settings.record(key, std::to_string(id));
  }
  if (implied.untied && !settings.is_inline("tie_word_embeddings")) settings.record("tie_word_embeddings", "false");
  if (implied.least_vocab_size > 0 && settings.has("vocab_size") &&
      settings.size("vocab_size", 1) < implied.least_vocab_size)
    settings.record("vocab_size", std::to_string(implied.least_vocab_size));
  // Gemma 4's embeddings for each layer grow along.
  const char* const per_layer = "vocab_size_per_layer_input";
  const bool grows = implied.least_vocab_size > 0 || settings.is_inline("vocab_size");
  if (grows && settings.has("vocab_size") && settings.has(per_layer) && !settings.is_inline(per_layer) &&
      settings.size(per_layer, 0, 0) < settings.size("vocab_size", 1)) {
    settings.record(per_layer, settings.value_of("vocab_size"));
  }
}

const char* balance_notice(const Config& config, const Model& model) {
  const bool balances = config.experts.balance_weight > 0;
  if (model.routed_layers == 0)
    return balances ? "experts.balance_weight has no effect on a model without routed experts" : nullptr;
  if (balances || !config.model.from.empty()) return nullptr;
  return "a router that starts at random tends to send most tokens to a few experts; set experts.balance_weight, such "
         "as to "
         "0.01, and watch busiest_expert in the metrics";
}

bool family_has(std::string_view config_json, bool Family::* trait) {
  const Json config = parse_json(config_json, "the checkpoint's model_config");
  return config.contains("model_type") && std::ranges::any_of(families, [&](const Family* family) {
           return family->*trait && config["model_type"] == family->type;
         });
}

}  // namespace

std::optional<Model> build_model(const Config& config, const std::filesystem::path& folder, Problems& problems,
                                 const Implied& implied) {
  std::optional<Settings> loaded;
  try {
    loaded.emplace(config, folder, problems);
  } catch (const InputError& error) {
    problems.add(config.origin("model.from"), error.what());
    return std::nullopt;
  }
  Settings& settings = *loaded;
  const Family* family = find_family(settings, problems);
  if (family != nullptr && !folder.empty() && settings.value_of("model_type") == as_json(family->whole.type)) {
    family = enter_language_model(settings, family->whole);
  }
  if (family == nullptr) return std::nullopt;
  refuse_other_classes(settings, family->architecture);
  refuse_other_arithmetic(settings);
  apply_implied(implied, settings);
  std::optional<Model> model = family->build(settings);
  settings.report_unknown_keys(std::string(family->type));
  if (!model) return std::nullopt;
  model->type = family->type;
  model->files.transposed = family->stores_transposed;
  model->files.experts_transposed = family->stores_experts_transposed;
  model->config_json = complete_config(settings, *family);
  if (!folder.empty() && config.data.sequence_length > model->trained_length) {
    model->notices.push_back(
        fmt::format("data.sequence_length = {} is beyond the {} positions that this model was trained on, so it has "
                    "yet to learn the rest; "
                    "shorten the rows, or to extend it set model.rope_scaling and model.max_position_embeddings",
                    config.data.sequence_length, model->trained_length));
  }
  if (const char* notice = balance_notice(config, *model)) model->notices.emplace_back(notice);
  if (model->routed_layers > 0 && config.precision.products == Products::fp8)
    model->notices.emplace_back(R"(precision.products = "fp8" leaves the routed experts in bf16)");
  choose_what_trains(config, family->lora_target, *model, problems);
  if (!settings.sound()) return std::nullopt;
  return model;
}

bool stores_transposed(std::string_view config_json) { return family_has(config_json, &Family::stores_transposed); }

bool stores_experts_transposed(std::string_view config_json) {
  return family_has(config_json, &Family::stores_experts_transposed);
}

CompileOptions compile_options(const Config& config, const std::optional<GpuTarget>& gpu, int examples_per_row) {
  CompileOptions options{.rows = config.batch.micro_size,
                         .sequence_length = config.data.sequence_length,
                         .dtype = config.precision.dtype,
                         .gradient_dtype = config.precision.main_grad ? DType::f32 : config.precision.dtype,
                         .eager = config.compile == CompileMode::off,
                         .gpu = gpu,
                         .examples_per_row = examples_per_row,
                         .ranks = config.parallel,
                         .fp8_products = config.precision.products == Products::fp8,
                         .nf4_base = config.lora && config.lora->base_dtype == BaseDType::nf4};
  // What autograd holds cannot be moved.
  if (config.activation_checkpointing != CheckpointingMode::none ||
      (options.eager && config.offload.activations != Tier::device)) {
    const bool selective = config.activation_checkpointing == CheckpointingMode::selective && !options.eager;
    options.recomputation = selective ? Recomputation::selective : Recomputation::full;
  }
  options.split_backward =
      config.pipeline.schedule == Schedule::zero_bubble && config.pipeline.stages > 1 && !options.eager;
  return options;
}

}  // namespace zt
