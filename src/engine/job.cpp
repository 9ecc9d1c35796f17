#include "engine/job.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "checkpoint/hub/hub.hpp"
#include "checkpoint/model_folder.hpp"
#include "data/files/inputs.hpp"
#include "data/tokenizer.hpp"
#include "engine/cuda/cuda_device.hpp"
#include "engine/divisibility.hpp"
#include "engine/speed_notices.hpp"
#include "models/models.hpp"
#include "plan/verify/verify.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

void append(std::vector<std::string>& to, const std::vector<std::string>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

/// Runs a check that throws, and keeps its error beside the others. Returns whether it passed.
template <class Check>
bool passes(Problems& problems, const Check& check) {
  try {
    check();
    return true;
  } catch (const InputError& error) {
    problems.add(error);
    return false;
  }
}

/// A model that starts at random must end its text as the run's tokenizer does, not as its family's first model did.
TokenIds tokenizer_ids(const Config& config) {
  if (!config.model.from.empty()) return {};
  TokenIds ids;
  try {
    const Tokenizer tokenizer = open_tokenizer(config.data, {});
    if (const auto bos = tokenizer.bos()) ids["bos_token_id"] = *bos;
    if (const auto eos = tokenizer.eos()) ids["eos_token_id"] = *eos;
  } catch (const InputError&) {
    // Token files need no tokenizer, and for text open_data says what is wrong with it.
    return {};
  }
  return ids;
}

/// PEFT loads an adapter onto the base as its own config.json describes it.
std::optional<std::string> adapter_notice(const Job& job) {
  if (!job.config.lora) return std::nullopt;
  std::vector<std::string> keys;
  if (job.config.lora->base_dtype == BaseDType::nf4) keys.emplace_back("lora.base_dtype");
  for (const auto& [key, value] : job.config.model.keys) {
    if (key.find("drop") != std::string::npos) continue;  // Serving has no dropout.
    Config without = job.config;
    without.model.keys.erase(key);
    Problems ignored;
    const std::optional<Model> base = build_model(without, job.model_folder, ignored, {});
    if (!base || base->config_json != job.model.config_json) keys.push_back("model." + key);
  }
  if (keys.empty()) return std::nullopt;
  return fmt::format(
      "an adapter cannot carry {}, so adapter/ on the base is another model than the one that is trained; "
      "serve final/, or load the base {}",
      fmt::join(keys, " and "),
      keys == std::vector<std::string>{"lora.base_dtype"} ? "in NF4, without double quantisation"
                                                          : "with the config.json in final/");
}

bool open_model(Job& job, Fetch fetch, Problems& problems) {
  const ModelConfig& wanted = job.config.model;
  if (!wanted.from.empty()) {
    try {
      job.model_folder = locate_model(wanted.from, fetch);
    } catch (const InputError& error) {
      problems.add(job.config.origin("model.from"), error.what());
      return false;
    }
  }
  std::optional<Model> model;
  if (!passes(problems,
              [&] { model = build_model(job.config, job.model_folder, problems, tokenizer_ids(job.config)); }) ||
      !model)
    return false;
  job.model = std::move(*model);
  append(job.notices, job.model.notices);
  if (job.model_folder.empty()) return true;
  for (const std::optional<std::string>& notice : {notice_if_incomplete(job.model_folder), adapter_notice(job)}) {
    if (notice) job.notices.push_back(*notice);
  }
  passes(problems, [&] {
    if (fetch == Fetch::small_files && awaits_weights(job.model_folder)) {
      job.notices.push_back(hub_id_of(job.model_folder)
                                ? "the model's weights are fetched when training starts, and checked then"
                                : job.model_folder.string() + " has no weights yet, which training needs");
    } else {
      const ModelFolder weights(job.model_folder, job.model.files);
      append(job.notices, weights.check(job.model.parameters, wanted, problems));
      for (const StoredTensor& tensor : weights.carried()) job.carried_bytes += tensor.bytes.size();
      if (job.carried_bytes > 0) {
        job.notices.push_back(
            fmt::format("only the language model trains; {} of other tensors, such as {:.80}, go into final/ unchanged",
                        format_bytes(job.carried_bytes), weights.carried().front().name));
      }
    }
  });
  return true;
}

/// What can be said of the data without a model.
void check_data_paths(const Config& config, Problems& problems) {
  for (const std::string key : {"data.train", "data.validation"}) {
    for (const DataSource& source : key == "data.train" ? config.data.train : config.data.validation) {
      passes(problems, [&] { data::expand_glob(source.path, config.origin(key) + ": " + key); });
    }
  }
}

/// Nothing for a CPU.
std::optional<GpuTarget> gpu_target(const Config& config, const JobRequest& request) {
  const DeviceChoice choice = config.run.device;
  if (choice == DeviceChoice::cpu) return std::nullopt;
  const CudaSurvey survey = survey_cuda();
  const int local_ranks = request.local_world_size > 0 ? request.local_world_size : config.launch.nproc_per_node;
  const bool cuda = request.data_mode == DataMode::inspect ? choice == DeviceChoice::cuda || !survey.gpus.empty()
                                                           : uses_cuda(choice, local_ranks, survey);
  if (!cuda) return std::nullopt;
  if (survey.gpus.empty()) return GpuTarget{.deterministic = config.run.deterministic};
  const Gpu& first = survey.gpus.front();
  if (config.precision.products == Products::fp8 && first.compute_capability < first_with_fp8 &&
      request.data_mode != DataMode::inspect) {
    throw InputError(
        R"({}: precision.products = "fp8" needs compute capability 8.9 or later, and the {} has {}.{}; remove that key)",
        config.origin("precision.products"), first.name, first.compute_capability / 10, first.compute_capability % 10);
  }
  return GpuTarget{first.compute_capability, first.multiprocessors, config.run.deterministic};
}

std::int64_t last_step_of(const Config& config, const Dataset& train) {
  if (config.run.steps) return *config.run.steps;
  const double steps = config.run.epochs.value_or(1) * static_cast<double>(train.samples()) /
                       static_cast<double>(config.batch.global_size);
  // 1.1 epochs of 100 samples in batches of 10 are 11 steps, though the product is a little more.
  return static_cast<std::int64_t>(std::ceil(steps * (1 - 1e-14)));
}

}  // namespace

Job prepare_job(const JobRequest& request) {
  Problems problems;
  Job job;
  job.config = request.config_text
                   ? load_config_text(*request.config_text, request.config, request.world_size, problems)
                   : load_config(request.config, request.world_size, problems);
  const Config& config = job.config;
  check_allowed_changes(request.allowed_changes, problems);
  const bool config_is_sound = problems.empty();
  std::optional<GpuTarget> gpu;
  passes(problems, [&] { gpu = gpu_target(config, request); });

  const Fetch fetch = request.data_mode == DataMode::inspect || !problems.empty() ? Fetch::small_files : Fetch::weights;
  const bool has_model = config.is_usable("model") && open_model(job, fetch, problems);
  if (has_model && config_is_sound && passes(problems, [&] { check_divisibility(config, job.model); })) {
    job.compiled = compile(job.model, compile_options(config, gpu, 1));
    passes(problems, [&] { job.plan = make_plan(config, job.profile(), world_size_of(config)); });
  }
  if (has_model && config.is_usable("data")) {
    // A job that will be refused anyway must not first tokenize its corpus.
    const DataMode mode = problems.empty() ? request.data_mode : DataMode::inspect;
    passes(problems,
           [&] { job.data = open_data(config, {job.model_folder, job.model.vocab_size, job.model.eos_ids, mode}); });
  } else if (config.is_usable("data")) {
    check_data_paths(config, problems);
  }
  problems.raise_if_any();

  // The plan came before the data, so that a bad layout is refused at once. Packing changes only what LibTorch's
  // attention allocates, which is no part of the plan.
  if (const int examples = job.data.examples_per_row(); examples > 1) {
    job.compiled = compile(job.model, compile_options(config, gpu, examples));
  }
  verify(job.plan, job.compiled);
  job.last_step = last_step_of(config, *job.data.train);
  append(job.notices, config_notices(config, world_size_of(config)));
  append(job.notices, speed_notices(config, job.compiled));
  append(job.notices, job.plan.notices);
  append(job.notices, job.data.notices);
  return job;
}

Prediction predict_variant(const Job& job, const Config& variant) {
  const CompileOptions& options = job.compiled.options;
  const CompiledModel compiled = compile(job.model, compile_options(variant, options.gpu, options.examples_per_row));
  return predict(make_plan(variant, compiled.profile, job.plan.mesh.world_size()), variant, compiled.profile,
                 job.cuda());
}

ParameterCount count_parameters(const Parameters& parameters) {
  ParameterCount count;
  for (const Parameter& parameter : parameters) {
    if (!parameter.is_buffer) count.all += parameter.elements();
    if (parameter.trainable) count.trainable += parameter.elements();
  }
  return count;
}

}  // namespace zt
