#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "config/load.hpp"
#include "graph/compile.hpp"
#include "models/models.hpp"
#include "plan/verify/verify.hpp"
#include "report/layouts/search.hpp"
#include "tests/plan/random_job.hpp"

using namespace zt;

namespace {

constexpr int ranks = 4;
constexpr std::string_view job_text = R"(
run = {output_dir = "out", steps = 1}
model = {type = "llama", vocab_size = 32000, hidden_size = 2048, intermediate_size = 5632, num_hidden_layers = 4, num_attention_heads = 16}
data = {train = ["none.txt"], sequence_length = 2048}
batch = {global_size = 16, micro_size = 1}
precision.dtype = "bf16"
)";

std::optional<Config> loaded(std::string_view text, const std::vector<std::string>& sets, int world_size, int nodes) {
  Problems problems;
  const Config config =
      load_config_text(text, {.file = "run.toml", .sets = sets, .nodes = nodes}, world_size, problems);
  return problems.empty() ? std::optional(config) : std::nullopt;
}

CompileOptions for_a_gpu(const Config& config) { return compile_options(config, GpuTarget{}, 1); }

/// Each combination of one value for each key.
std::vector<std::vector<std::string>> grid() {
  std::vector<std::vector<std::string>> all{{}};
  for (const auto& [key, values] : std::vector<std::pair<std::string, std::vector<std::string>>>{
           {"parallel.tensor=", {"1", "2"}},
           {"pipeline.stages=", {"1", "2", "4"}},
           {"zero.stage=", {"1", "2", "3"}},
           {"batch.micro_size=", {"1", "2", "4"}},
           {"activation_checkpointing.mode=", {"none", "selective", "full"}}}) {
    for (const std::vector<std::string>& start : std::exchange(all, {})) {
      for (const std::string& value : values) all.emplace_back(start).push_back(key + value);
    }
  }
  return all;
}

}  // namespace

TEST_CASE("the search finds a layout as quick as the best of a whole grid, within any memory") {
  const auto [name, nodes] = GENERATE(std::pair("h100", 1), std::pair("rtx4090", 2));
  const Hardware hardware = load_hardware(name);
  const Config config = loaded(job_text, {}, ranks, nodes).value_or(Config{});
  Problems problems;
  const Model model = build_model(config, {}, problems).value_or(Model{});
  REQUIRE(problems.empty());
  std::map<std::int64_t, double> seconds_by_need;
  for (const std::vector<std::string>& sets : grid()) {
    const std::optional<Config> variant = loaded(job_text, sets, ranks, nodes);
    if (!variant) continue;
    const ModelProfile profile = compile(model, for_a_gpu(*variant)).profile;
    const Plan plan = make_plan(*variant, profile, ranks);
    const double seconds = simulate(plan, *variant, profile, hardware).seconds;
    double& least =
        seconds_by_need.try_emplace(largest_device_need(predict(plan, *variant, profile, true)), seconds).first->second;
    least = std::min(least, seconds);
  }
  REQUIRE(seconds_by_need.size() > 50);
  double best = HUGE_VAL;
  for (const auto& [bytes, seconds] : seconds_by_need) {
    if (seconds >= best) continue;
    best = seconds;
    INFO(name << " within " << bytes);
    const LayoutAnswer answer =
        find_layouts({config, ranks, hardware, {bytes}, {.cost_of_change = 0}, &model, for_a_gpu});
    REQUIRE(answer.layouts.size() == 1);
    CHECK(largest_device_need(answer.layouts.front().prediction) <= bytes);
    CHECK(answer.layouts.front().time.seconds <= 1.03 * best);
  }
}

TEST_CASE("random jobs get layouts that load from their flags, keep the batch, fit, and pass the verifier") {
  int layouts = 0;
  for (std::uint64_t seed = 0; seed < synthetic::sweep_size(6, 120); ++seed) {
    synthetic::RandomJob job = synthetic::random_job(seed, synthetic::Over::all_axes_and_savings);
    job.config.run = {.output_dir = "/out", .steps = 1};
    job.config.data.train = {{"/none.txt"}};
    const std::string text = to_toml(job.config);
    INFO("seed " << seed << "\n" << text);
    const int world = job.world_size;
    const int nodes = world % 2 == 0 ? 2 : 1;
    const Config config = loaded(text, {}, world, nodes).value_or(Config{});
    REQUIRE(config.batch.global_size == job.config.batch.global_size);
    const auto for_a_cpu = [](const Config& of) { return compile_options(of, std::nullopt, 1); };
    const auto need_of = [&](const Config& of) {
      const CompiledModel compiled = compile(job.model, for_a_cpu(of));
      const Plan plan = make_plan(of, compiled.profile, world);
      verify(plan, compiled);
      return largest_device_need(predict(plan, of, compiled.profile, false));
    };
    const std::int64_t limit = need_of(config) - 1;
    const LayoutQuestion question{config,     world,    load_hardware("cpu"), {limit}, {.most_layouts = 3},
                                  &job.model, for_a_cpu};
    for (const FittingLayout& layout : find_layouts(question).layouts) {
      INFO(fmt::format("{}", fmt::join(layout.sets, " ")));
      const Config again = loaded(text, layout.sets, world, nodes).value_or(Config{});
      REQUIRE(again.batch.global_size == config.batch.global_size);
      CHECK(need_of(again) == largest_device_need(layout.prediction));
      CHECK(need_of(again) <= limit);
      ++layouts;
    }
  }
  CHECK(layouts > 10);
}
