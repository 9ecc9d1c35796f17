#include "engine/fitting.hpp"

#include <fmt/ranges.h>

#include "engine/cuda/cuda_device.hpp"
#include "engine/starting_model.hpp"
#include "report/layouts/listing.hpp"
#include "support/machine.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

/// A change that saves memory, and trains something else.
struct Concession {
  std::string name;
  std::vector<std::string> sets;
  Config config;
};

/// The mildest first.
std::vector<Concession> concessions_for(const Config& config) {
  std::vector<Concession> all;
  if (!config.lora && config.optimizer.state_dtype == DType::f32) {
    all.push_back({"optimizer state in bf16", {"optimizer.state_dtype=bf16"}, config});
    all.back().config.optimizer.state_dtype = DType::bf16;
  }
  if (config.model.from.empty()) return all;
  Concession lora{"LoRA", {}, config};
  if (!config.lora) {
    lora.sets.push_back(fmt::format("lora.rank={}", lora.config.lora.emplace().rank));
    all.push_back(lora);
  }
  if (lora.config.lora && std::exchange(lora.config.lora->base_dtype, BaseDType::nf4) != BaseDType::nf4) {
    lora.name = "LoRA on an NF4 base";
    lora.sets.emplace_back("lora.base_dtype=nf4");
    all.push_back(lora);
  }
  return all;
}

std::optional<std::string> offer(LayoutQuestion question, Concession concession) {
  Problems problems;
  const std::optional<StartingModel> start = describe_start(concession.config, Fetch::small_files, problems);
  if (!start) return std::nullopt;
  question.config = concession.config;
  question.options = {};
  question.model = &start->model;
  const LayoutAnswer answer = find_layouts(question);
  if (answer.layouts.empty()) return std::nullopt;
  const FittingLayout& layout = answer.layouts.front();
  concession.sets.insert(concession.sets.end(), layout.sets.begin(), layout.sets.end());
  return fmt::format("{} fits, but changes the result:\n  {}", concession.name, set_flags(concession.sets));
}

}  // namespace

std::optional<Hardware> known_hardware(const Job& job) {
  if (job.hardware || !job.cuda()) return job.hardware;
  const CudaSurvey survey = survey_cuda();
  if (survey.gpus.empty()) return std::nullopt;
  const auto name = hardware_name_of(survey.gpus.front().name, survey.gpus.front().memory_bytes);
  return name ? std::optional(load_hardware(*name)) : std::nullopt;
}

Hardware hardware_for(const Job& job) {
  if (const std::optional<Hardware> known = known_hardware(job)) return *known;
  Hardware hardware = load_hardware(job.cuda() ? "h100" : "cpu");
  if (!job.cuda()) hardware.processor.units = std::max(usable_cores(), job.config.launch.nproc_per_node);
  return hardware;
}

MemoryLimits limits_for(const Job& job, std::optional<std::int64_t> device_bytes) {
  if (!job.cuda() && !job.hardware) return {device_bytes};
  const Hardware hardware = hardware_for(job);
  const int ranks = job.config.launch.nproc_per_node;
  const std::int64_t each = device_bytes.value_or(hardware.device_bytes(ranks));
  const auto on_a_cpu = static_cast<std::int64_t>(std::min(static_cast<double>(each) * ranks, 0x1p60));
  return {each, std::max(hardware.node_bytes(ranks), job.cuda() ? 0 : on_a_cpu)};
}

LayoutQuestion question_for(const Job& job, int world_size, const MemoryLimits& limits, const SearchOptions& options) {
  return {.config = job.config,
          .world_size = world_size,
          .hardware = hardware_for(job),
          .limits = limits,
          .options = options,
          .model = &job.model,
          .compile_options = [like = job.compiled.options](const Config& variant) {
            return compile_options(variant, like.gpu, like.examples_per_row);
          }};
}

std::string fit_advice(const LayoutQuestion& question, const LayoutAnswer& answer) {
  if (!answer.layouts.empty()) {
    const FittingLayout& layout = answer.layouts.front();
    return fmt::format("the cheapest change that fits at the same global batch needs {}:\n  {}",
                       format_bytes(largest_device_need(layout.prediction)), set_flags(layout.sets));
  }
  const Config& config = question.config;
  std::string text = "no layout that trains the same model fits on these ranks";
  const std::int64_t least = answer.least_device_bytes.value_or(0);
  if (least > question.limits.device_bytes.value_or(least)) {
    text += fmt::format(", where the leanest needs about {}", format_bytes(least));
  } else if (question.limits.node_bytes) {
    text += fmt::format(", with {} of a node's host memory for them", format_bytes(*question.limits.node_bytes));
  }
  std::vector<std::string_view> ways{"more devices", "a shorter data.sequence_length"};
  if (config.precision.dtype == DType::f32) ways.emplace_back("a 16-bit precision.dtype");
  text += fmt::format("; use {} or a smaller model", fmt::join(ways, ", "));
  std::string offers;
  for (const Concession& concession : concessions_for(config)) {
    const std::optional<std::string> offered = offer(question, concession);
    if (offered) offers += '\n' + *offered;
    if (offered && concession.config.lora) break;
  }
  if (!offers.empty()) return text + ". Otherwise:" + offers;
  return text +
         (config.model.from.empty()
              ? ". Optimizer state in bf16 would change the result and still not fit; LoRA and NF4 need model.from"
              : ". Optimizer state in bf16, LoRA and NF4 would change the result, and still not fit");
}

}  // namespace zt
