#include <catch2/catch_test_macros.hpp>

#include "engine/doctor/small_job.hpp"
#include "plan/verify/verify.hpp"
#include "tests/engine/in_process.hpp"
#include "tests/plan/random_job.hpp"

using namespace zt;
using namespace zt::test;

namespace {

/// Makes every gradient show in the weights, and keeps the tiny models from magnifying rounding errors.
void make_comparable(Config& config) {
  config.precision = {};
  config.optimizer.lr = 0.03;
  config.optimizer.eps = 1;
  config.optimizer.weight_decay = 0;
  config.optimizer.muon_least_norm = 1;
  config.optimizer.state_dtype = DType::f32;
  config.model.keys["initializer_range"] = "0.2";
  config.model.keys[config.model.type == "gpt2" ? "layer_norm_epsilon" : "rms_norm_eps"] = "0.1";
}

void train_random_jobs(synthetic::Over over, std::uint64_t count) {
  for (std::uint64_t seed = 0; count > 0; ++seed) {
    synthetic::RandomJob drawn = synthetic::random_job(seed, over, make_comparable);
    if (drawn.world_size > 24) continue;
    --count;
    INFO("seed " << seed << ", " << drawn.world_size << " ranks\n" << to_toml(drawn.config));
    Job job{.config = drawn.config, .model = drawn.model, .last_step = 2};
    job.data.train = job.data.validation =
        made_up_rows(job.config.data.sequence_length, job.model.vocab_size, seed % 2 == 0,
                     job.config.dpo ? std::max<std::int64_t>(job.config.data.sequence_length / 8, 1) : 0);
    drawn.compiled.options.examples_per_row = job.data.examples_per_row();
    job.compiled = compile(job.model, drawn.compiled.options);
    job.plan = make_plan(job.config, job.profile(), drawn.world_size);
    verify(job.plan, job.compiled);
    const std::string found = difference(train_in_process(job, {.seed = seed}), train_in_process(plain_job(job)), 1e-7);
    INFO(found);
    CHECK(found.empty());
  }
}

}  // namespace

TEST_CASE("random jobs over all axes, of every family, train the one-rank model") {
  train_random_jobs(synthetic::Over::all_axes, synthetic::sweep_size(30, 200));
}

TEST_CASE("random jobs over all axes with offloading, NF4 and Muon train the one-rank model") {
  train_random_jobs(synthetic::Over::all_axes_and_savings, synthetic::sweep_size(25, 200));
}

TEST_CASE("a tensor that the tensor ranks all hold stays the same on them, bit for bit") {
  const Job job = Workbench().job(4, {"parallel.tensor=2", "model.type=qwen3", "model.intermediate_size=20",
                                      "data.sequence_length=8", "optimizer.type=adamw", "run.steps=3"});
  std::vector<std::vector<float>> copies(4);
  const auto keep = [&](int rank, const RunState& state, const RankState& memory, const Instruction& instruction) {
    if (state.step < 3 || !std::holds_alternative<Agree>(instruction)) return;
    for (const Group& group : memory.stage().layout.groups) {
      const auto* weights = static_cast<const float*>(memory.buffer(group.residents.weights).data);
      for (const Placement& place : group.placements) {
        if (!group.sharding.windows)
          copies[rank].insert(copies[rank].end(), weights + place.elements.begin, weights + place.elements.end);
      }
    }
  };
  train_in_process(job, {.before = keep});
  REQUIRE(std::ranges::count(copies[0], 1.0F) * 2 < std::ssize(copies[0]));
  for (const std::vector<float>& copy : copies) CHECK(copy == copies[0]);
}
