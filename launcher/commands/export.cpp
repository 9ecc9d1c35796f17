#include "checkpoint/export.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "launcher/command.hpp"
#include "models/models.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

DType parse_dtype(const std::string& text) {
  const std::string name = lower_case(text);
  if (name == "fp32" || name == "float32") return DType::f32;
  if (name == "bf16" || name == "bfloat16") return DType::bf16;
  if (name == "fp16" || name == "float16") return DType::f16;
  throw InputError("--dtype: {} is not a dtype to export in; give fp32, bf16 or fp16", text);
}

Checkpoint choose_checkpoint(const fs::path& named, std::optional<std::int64_t> step) {
  if (!step) return open_checkpoint(named);
  std::vector<std::int64_t> steps = checkpoint_steps(named);
  if (std::ranges::find(steps, *step) != steps.end()) return whole_checkpoint(named, *step);
  if (steps.empty()) {
    Checkpoint only = open_checkpoint(named);
    if (only.state().step == *step) return only;
    steps.push_back(only.state().step);
  }
  throw InputError("{}: it has no checkpoint of step {}; --step can be {}", named.string(), *step,
                   fmt::join(steps, " or "));
}

int run_export(const Arguments& arguments) {
  const fs::path to = arguments.text("--to").value_or("");
  std::optional<DType> dtype;
  if (const auto text = arguments.text("--dtype")) dtype = parse_dtype(*text);
  // Verifying a large checkpoint takes a while, so what is quick to refuse comes first.
  check_export_target(to);
  const Checkpoint checkpoint = choose_checkpoint(arguments.text("run_dir").value_or(""), arguments.integer("--step"));
  const ExportOptions options{dtype.value_or(checkpoint.run().dtype), stores_transposed(checkpoint.run().model_config),
                              stores_experts_transposed(checkpoint.run().model_config)};
  export_model(checkpoint, to, options);
  log_info(fmt::format("exported step {} in {} to {}", checkpoint.state().step, name_of(options.dtype), to.string()));
  if (checkpoint.run().lora)
    log_info(fmt::format("LoRA is merged in; the adapter alone is in {}", (to / "adapter").string()));
  return exit_finished;
}

}  // namespace

Command export_command() {
  return {.name = "export",
          .summary = "Write a Hugging Face folder from a checkpoint",
          .examples =
              "zerotrain export runs/demo --to model\n"
              "zerotrain export runs/demo --to model-500 --step 500 --dtype bf16",
          .flags = {{"run_dir", Flag::Kind::path, "RUN_DIR", "A run's output_dir, or one of its checkpoints", true},
                    {"--to", Flag::Kind::path, "DIR", "The folder to write; it must be new or empty", true},
                    {"--step", Flag::Kind::integer, "N", "The checkpoint's step; by default the newest whole one"},
                    {"--dtype", Flag::Kind::text, "DTYPE", "fp32, bf16 or fp16; by default the run's precision.dtype"}},
          .run = run_export};
}

}  // namespace zt
