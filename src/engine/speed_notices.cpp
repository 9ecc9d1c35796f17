#include "engine/speed_notices.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "graph/ops/all.hpp"

namespace zt {
namespace {

using Notices = std::vector<std::string>;

/// Lifts the obstacles one by one, so that it names all of them, and only keys that help.
std::string blockwise_notice(AttentionProblem problem, const GpuTarget& gpu) {
  Notices causes;
  Notices remedies;
  if (std::exchange(problem.drops, false)) {
    causes.emplace_back("attention dropout");
    remedies.emplace_back("model.attention_dropout (gpt2: model.attn_pdrop) = 0");
  }
  if (problem.head_dim > 256 && std::exchange(problem.segments, 0) > 0) {
    causes.push_back(fmt::format("packing with heads of {}", problem.head_dim));
    remedies.emplace_back("data.pack = false");
  }
  if (problem.dtype == DType::f32 && (problem.segments > 0 || problem.slides())) {
    causes.emplace_back(problem.segments > 0 ? "packing in fp32" : "a sliding window in fp32");
    remedies.emplace_back(R"(precision.dtype = "bf16")");
    problem.dtype = DType::bf16;
  }
  if (choose_route(problem, gpu) == AttentionRoute::blockwise) {
    causes.push_back(fmt::format("a head size of {}", problem.head_dim));
    remedies.emplace_back("model.head_dim to a multiple of 8 up to 192, or 256, if the model starts at random");
  }
  return fmt::format("slow: {} keeps a GPU from using fused attention; set {}", fmt::join(causes, ", and "),
                     fmt::join(remedies, ", and "));
}

std::optional<std::string> attention_notice(const AttentionProblem& problem, const GpuTarget& gpu) {
  if (problem.sequence_length == 1) return std::nullopt;
  const AttentionRoute route = choose_route(problem, gpu);
  if (route == AttentionRoute::blockwise) return blockwise_notice(problem, gpu);
  if (route != AttentionRoute::flash || !gpu.deterministic) return std::nullopt;
  return "slow: attention's backward pass takes more time and memory without atomic sums; unless every run must give "
         "the same bits, set run.deterministic = false";
}

void add_attention_notices(const CompiledModel& model, const GpuTarget& gpu, Notices& notices) {
  for (const CompiledUnit& unit : model.units) {
    for (const Node& node : unit.nodes[Phase::forward]) {
      const auto* attention = node.op.as<op::Attention>();
      if (attention == nullptr) continue;
      const auto notice = attention_notice(attention->problem({{node, unit.values}, model.options}), gpu);
      if (notice && std::ranges::count(notices, *notice) == 0) notices.push_back(*notice);
    }
  }
}

}  // namespace

Notices speed_notices(const Config& config, const CompiledModel& model) {
  Notices notices;
  const auto say_if = [&](bool holds, const char* text) {
    if (holds) notices.emplace_back(text);
  };
  const bool fp32 = config.precision.dtype == DType::f32;
  if (!model.options.gpu) {
    say_if(config.compile == CompileMode::reduce_overhead,
           R"(compile.mode = "reduce-overhead" needs CUDA graphs; on a CPU it runs as "default")");
    say_if(fp32 && config.precision.tf32, "precision.tf32 has no effect on a CPU");
    say_if(config.precision.products == Products::fp8,
           "on a CPU, fp8 products are rounded as on a GPU, and are no faster");
    say_if(config.offload.optimizer == Tier::host || config.offload.weights == Tier::host ||
               config.offload.activations == Tier::host,
           R"(on a CPU, offloading to the host saves no memory; offload.optimizer = "disk" does)");
    return notices;
  }
  say_if(fp32 && !config.precision.tf32,
         R"(slow: products in fp32 leave a GPU's tensor cores idle; set precision.dtype = "bf16", or )"
         "precision.tf32 = true");
  say_if(config.compile == CompileMode::off,
         R"(slow: each op is a pass over memory, and attention gets a full mask; set compile.mode = "default")");
  say_if(
      !config.zero.overlap_comm && config.batch.global_size > config.batch.micro_size * config.batch.accumulation_steps,
      "slow: the GPU idles during each transfer; set zero.overlap_comm = true");
  say_if(config.precision.products == Products::fp8 && model.options.gpu->compute_capability < first_with_fp8,
         R"(this machine's GPU has no fp8, and would refuse precision.products = "fp8")");
  add_attention_notices(model, *model.options.gpu, notices);
  return notices;
}

}  // namespace zt
