#include "engine/job.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "data/files/inputs.hpp"
#include "engine/cuda/cuda_device.hpp"
#include "engine/divisibility.hpp"
#include "engine/speed_notices.hpp"
#include "engine/starting_model.hpp"
#include "engine/untrained_tokens.hpp"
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

/// PEFT loads an adapter onto the base as its own config.json describes it.
std::optional<std::string> adapter_notice(const Job& job, const Implied& implied) {
  if (!job.config.lora && job.source.adapter.empty()) return std::nullopt;
  if (!job.config.lora) {
    return fmt::format(
        "the adapter in {} is merged into its base, and all weights train; with a [lora] table, only its "
        "factors would",
        job.source.adapter.string());
  }
  std::vector<std::string> keys;
  if (job.config.lora->base_dtype == BaseDType::nf4) keys.emplace_back("lora.base_dtype");
  for (const auto& [key, value] : job.config.model.keys) {
    if (key.find("drop") != std::string::npos) continue;  // Serving has no dropout.
    Config without = job.config;
    without.model.keys.erase(key);
    Problems ignored;
    const std::optional<Model> base = build_model(without, job.source.folder, ignored, implied);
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

void check_weights(Job& job, Problems& problems) {
  const Config& config = job.config;
  const StartingWeights weights(job.source, job.model);
  const bool may_grow = !config.data.new_tokens.empty() || config.model.keys.contains("vocab_size");
  append(job.notices, weights.check(config.model, may_grow, problems));
  job.has_weights = true;
  for (Parameter& parameter : job.model.parameters) {
    NamedTensor& tensor = parameter.parts.front();
    if (config.lora && weights.replaces(tensor)) tensor.with_adapter = true;
  }
  const std::vector<StoredTensor> carried = weights.base().carried();
  for (const StoredTensor& tensor : carried) job.carried_bytes += tensor.bytes.size();
  if (job.carried_bytes == 0) return;
  job.notices.push_back(
      fmt::format("only the language model trains; {} of other tensors, such as {:.80}, go into final/ unchanged",
                  format_bytes(job.carried_bytes), carried.front().name));
}

bool open_model(Job& job, Fetch fetch, Problems& problems) {
  std::optional<StartingModel> start = describe_start(job.config, fetch, problems);
  if (!start) return false;
  job.source = start->source;
  job.model = std::move(start->model);
  append(job.notices, job.model.notices);
  const fs::path& folder = job.source.folder;
  if (folder.empty()) return true;
  for (const std::optional<std::string>& notice : {notice_if_incomplete(folder), adapter_notice(job, start->implied)}) {
    if (notice) job.notices.push_back(*notice);
  }
  passes(problems, [&] {
    if (fetch == Fetch::weights || !awaits_weights(folder)) return check_weights(job, problems);
    job.notices.push_back(hub_id_of(folder) ? "the model's weights are fetched when training starts, and checked then"
                                            : folder.string() + " has no weights yet, which training needs");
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

void check_fp8(const Config& config, const std::string& gpu_name, int compute_capability) {
  if (config.precision.products != Products::fp8 || compute_capability >= first_with_fp8) return;
  throw InputError(
      R"({}: precision.products = "fp8" needs compute capability 8.9 or later, and the {} has {}.{}; remove that key)",
      config.origin("precision.products"), gpu_name, compute_capability / 10, compute_capability % 10);
}

void take_device_of(const Hardware& hardware, Job& job) {
  const DeviceChoice device = hardware.cuda ? DeviceChoice::cuda : DeviceChoice::cpu;
  const DeviceChoice stated = std::exchange(job.config.run.device, device);
  if (stated != device && stated != DeviceChoice::automatic)
    job.notices.push_back(
        fmt::format("this plan is for {}, though run.device names another kind of device", hardware.name));
}

GpuTarget described_gpu(const Config& config, const Hardware& hardware) {
  const GpuTarget gpu{static_cast<int>(hardware.processor.compute_capability),
                      static_cast<int>(hardware.processor.units), config.run.deterministic};
  check_fp8(config, hardware.name, gpu.compute_capability);
  return gpu;
}

/// Nothing for a CPU.
std::optional<GpuTarget> gpu_target(const Config& config, const JobRequest& request) {
  const DeviceChoice choice = config.run.device;
  if (choice == DeviceChoice::cpu) return std::nullopt;
  if (request.hardware && request.data_mode == DataMode::inspect) return described_gpu(config, *request.hardware);
  const CudaSurvey survey = survey_cuda();
  const int local_ranks = request.local_world_size > 0 ? request.local_world_size : config.launch.nproc_per_node;
  const bool cuda = request.data_mode == DataMode::inspect ? choice == DeviceChoice::cuda || !survey.gpus.empty()
                                                           : uses_cuda(choice, local_ranks, survey);
  if (!cuda) return std::nullopt;
  if (survey.gpus.empty()) return GpuTarget{.deterministic = config.run.deterministic};
  const Gpu& first = survey.gpus.front();
  if (request.data_mode != DataMode::inspect) check_fp8(config, first.name, first.compute_capability);
  return GpuTarget{first.compute_capability, first.multiprocessors, config.run.deterministic};
}

/// The weights' gradients wait with all that they are made from, whether that was kept or computed again.
std::optional<std::string> zero_bubble_notice(const Job& job) {
  const CompileOptions& options = job.compiled.options;
  if (!options.split_backward || options.recomputation == Recomputation::none) return std::nullopt;
  Config plain = job.config;
  plain.pipeline.schedule = Schedule::one_f_one_b;
  const std::int64_t own = largest_peak(predict(job.plan, job.config, job.profile(), job.cuda()));
  const std::int64_t other = largest_peak(predict_variant(job, plain));
  if (own <= other + (other / 50)) return std::nullopt;
  return fmt::format(
      "zero_bubble holds what checkpointing recomputes until it takes the weights' gradients, so a rank peaks at {}; "
      "with pipeline.schedule = \"1f1b\" that is {}",
      format_bytes(own), format_bytes(other));
}

std::int64_t last_step_of(const Config& config, const Dataset& train) {
  if (config.run.steps) return *config.run.steps;
  const double steps = config.run.epochs.value_or(1) * static_cast<double>(train.samples()) /
                       static_cast<double>(config.batch.global_size);
  // 1.1 epochs of 100 samples in batches of 10 are 11 steps, though the product is a little more.
  return static_cast<std::int64_t>(std::ceil(steps * (1 - 1e-14)));
}

void check_start_step(const Job& job) {
  const LrScheduleConfig& schedule = job.config.lr_schedule;
  const std::int64_t end = schedule.total_steps.value_or(job.last_step);
  if (schedule.start_step < end) return;
  throw InputError(
      "{}: lr_schedule.start_step = {} leaves the schedule no steps, since it ends at step {}; {} counts from the "
      "first step of all, so raise it",
      job.config.origin("lr_schedule.start_step"), schedule.start_step, end,
      schedule.total_steps ? "lr_schedule.total_steps" : "run.steps");
}

}  // namespace

Job prepare_job(const JobRequest& request) {
  Problems problems;
  Job job{.hardware = request.hardware};
  job.config = request.config_text
                   ? load_config_text(*request.config_text, request.config, request.world_size, problems)
                   : load_config(request.config, request.world_size, problems);
  if (request.amend) request.amend(job.config);
  if (request.hardware && request.data_mode == DataMode::inspect) take_device_of(*request.hardware, job);
  const Config& config = job.config;
  const bool plans = !request.config.layout_is_open;
  check_allowed_changes(request.allowed_changes, problems);
  const bool config_is_sound = problems.empty();
  std::optional<GpuTarget> gpu;
  passes(problems, [&] { gpu = gpu_target(config, request); });

  const Fetch fetch = request.data_mode == DataMode::inspect || !problems.empty() ? Fetch::small_files : Fetch::weights;
  const bool has_model = config.is_usable("model") && open_model(job, fetch, problems);
  if (plans && has_model && config_is_sound && passes(problems, [&] { check_divisibility(config, job.model); })) {
    job.compiled = compile(job.model, compile_options(config, gpu, 1));
    passes(problems, [&] { job.plan = make_plan(config, job.profile(), world_size_of(config)); });
  }
  if (has_model && config.is_usable("data")) {
    // A job that will be refused anyway must not first tokenize its corpus.
    const DataMode mode = problems.empty() ? request.data_mode : DataMode::inspect;
    passes(problems, [&] { job.data = open_data(config, job.data_context(mode)); });
  } else if (config.is_usable("data")) {
    check_data_paths(config, problems);
  }
  problems.raise_if_any();
  job.last_step = last_step_of(config, *job.data.train);
  check_start_step(job);
  if (!plans) {
    job.compiled.options = compile_options(config, gpu, job.data.examples_per_row());
    return job;
  }

  // The plan came before the data, so that a bad layout is refused at once. Packing changes only what LibTorch's
  // attention allocates, which is no part of the plan.
  if (const int examples = job.data.examples_per_row(); examples > 1) {
    job.compiled = compile(job.model, compile_options(config, gpu, examples));
  }
  verify(job.plan, job.compiled);
  append(job.notices, config_notices(config, world_size_of(config)));
  append(job.notices, speed_notices(config, job.compiled));
  append(job.notices, job.plan.notices);
  append(job.notices, job.data.notices);
  for (const std::optional<std::string>& notice : {zero_bubble_notice(job), untrained_tokens_notice(job)}) {
    if (notice) job.notices.push_back(*notice);
  }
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
