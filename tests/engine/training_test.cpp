#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "tests/engine/in_process.hpp"

using namespace zt;
using namespace zt::test;
using Catch::Matchers::ContainsSubstring;

namespace {

/// Puts an infinity into one rank's gradient, in one step, just before the norm is taken.
Rig overflow_on(int faulty_rank, std::int64_t step) {
  return {.before = [=](int rank, const RunState& state, const RankState& memory, const Instruction& instruction) {
    if (rank != faulty_rank || state.step + 1 != step || !std::holds_alternative<Agree>(instruction)) return;
    const float infinity = INFINITY;
    convert_on_host(&infinity, DType::f32, memory.counted().front().gradient.elements.slice({0, 1}));
  }};
}

double relative_error(double value, double expected) { return std::abs(value - expected) / expected; }

/// How far the least exact tensor's update is from the expected one, as a share of that.
double worst_update_error(const Outcome& ours, const Outcome& expected) {
  double worst = 0;
  for (const auto& [name, wanted] : expected.end) {
    std::vector<float> reached = expected.start.at(name);
    for (std::size_t i = 0; i < reached.size(); ++i) reached[i] += ours.end.at(name).at(i) - ours.start.at(name).at(i);
    const double error = distance(reached, wanted) / distance(wanted, expected.start.at(name));
    if (std::isnan(error)) return error;
    worst = std::max(worst, error);
  }
  return worst;
}

}  // namespace

TEST_CASE("when one rank of one stage overflows in fp16, all skip the step and lower the scale") {
  const Workbench bench;
  const Settings settings{"precision.dtype=fp16", "precision.initial_loss_scale=256",
                          "pipeline.stages=2",    "zero.stage=2",
                          "optimizer.type=adamw", "optimizer.lr=0.01"};
  const Outcome skipped = train_in_process(bench.job(4, settings), overflow_on(3, 2));
  for (int rank = 0; rank < 4; ++rank) {
    CHECK_FALSE(skipped.steps_by_rank[rank][0].verdict.skipped);
    CHECK(skipped.steps_by_rank[rank][1].verdict.skipped);
    const RunState& state = skipped.state_by_rank[rank];
    CHECK(state.loss_scale == 128);
    CHECK(state.updates == 1);
    CHECK(state.samples_consumed == 24);
  }
  CHECK(skipped.end == train_in_process(bench.job(4, settings + Settings{"run.steps=1"})).end);
}

TEST_CASE("the loss scale doubles after a window without overflow") {
  const Workbench bench;
  const Outcome outcome = train_in_process(bench.job(
      1, {"precision.dtype=fp16", "precision.initial_loss_scale=4", "precision.loss_scale_window=2", "run.steps=5"}));
  CHECK(outcome.state_by_rank[0].loss_scale == 16);
}

TEST_CASE("outside fp16, a norm that is not finite stops the run before any update") {
  const Workbench bench;
  Rig rig = overflow_on(1, 1);
  std::atomic<int> updates = 0;
  rig.before = [&, inject = rig.before](int rank, const RunState& state, const RankState& memory,
                                        const Instruction& instruction) {
    inject(rank, state, memory, instruction);
    if (std::holds_alternative<Update>(instruction)) ++updates;
  };
  CHECK_THROWS_WITH(train_in_process(bench.job(2, {}), rig),
                    ContainsSubstring("step 1: the gradient norm is not finite"));
  CHECK(updates == 0);
}

TEST_CASE("16-bit training follows fp32 under every ZeRO stage, gradient dtype and wire dtype") {
  const Workbench bench;
  const Outcome exact = train_in_process(bench.job(1, {"model.tie_word_embeddings=true"}));
  int combination = 0;
  for (const std::string dtype : {"fp32", "bf16", "fp16"}) {
    for (const std::string wire : {"fp32", "bf16", "fp16"}) {
      for (int stage = 0; stage <= 3; ++stage, ++combination) {
        const Settings settings{"model.tie_word_embeddings=true",
                                "precision.dtype=" + dtype,
                                "precision.reduce_dtype=" + wire,
                                "precision.initial_loss_scale=64",
                                fmt::format("precision.main_grad={}", combination % 3 != 0),
                                fmt::format("compile.mode={}", combination % 5 == 0 ? "off" : "default"),
                                fmt::format("zero.stage={}", stage),
                                "pipeline.stages=2"};
        INFO("combination " << combination);
        const Outcome outcome =
            train_in_process(bench.job(4, settings), {.seed = static_cast<std::uint64_t>(combination)});
        // bf16 keeps 8 bits; six blocks of it are good to a few parts in a hundred.
        for (std::size_t step = 0; step < 2; ++step) {
          CHECK(relative_error(outcome.steps()[step].verdict.loss, exact.steps()[step].verdict.loss) < 0.01);
          CHECK(relative_error(outcome.steps()[step].verdict.grad_norm, exact.steps()[step].verdict.grad_norm) < 0.05);
        }
        CHECK(worst_update_error(outcome, exact) < 0.1);
      }
    }
  }
}
