#include <catch2/catch_test_macros.hpp>

#include "config/load.hpp"
#include "plan/time/simulator.hpp"
#include "tests/plan/inspect.hpp"
#include "tests/plan/random_job.hpp"

using namespace zt;
using namespace zt::synthetic;

TEST_CASE("random jobs pass the verifier, and their predictions hold what the model needs") {
  int most_ranks = 0;
  for (std::uint64_t seed = 0; seed < sweep_size(1500, 7500); ++seed) {
    const RandomJob job = random_job(seed, seed % 3 == 0 ? Over::data_and_pipeline : Over::all_axes);
    INFO("seed " << seed << "\n" << to_toml(job.config));
    const ModelProfile& model = job.compiled.profile;
    const Plan plan = make_plan(job.config, model, job.world_size);
    CHECK_NOTHROW(verify(plan, job.compiled));
    const Prediction prediction = predict(plan, job.config, model, false);
    REQUIRE(std::ssize(prediction.ranks) == job.world_size);
    most_ranks = std::max(most_ranks, job.world_size);

    // What follows is reckoned from the model and the config, and reads no layout or buffer.
    const OptimizerConfig& optimizer = job.config.optimizer;
    const int moments = optimizer.type == OptimizerType::adamw ? 2 : static_cast<int>(optimizer.momentum > 0);
    const int replicas = plan.mesh.data_ranks();
    const int groups = job.config.zero.shard_size > 0 ? replicas / job.config.zero.shard_size : 1;
    RankPrediction least;
    for (const Parameter& parameter : model.parameters) {
      const NamedTensor& tensor = parameter.parts.front();
      const std::int64_t with_padding = parameter.elements() * tensor.cut.shares * tensor.slabs;
      const std::int64_t trained = parameter.trainable ? with_padding : 0;
      const int holders = std::max(replicas / tensor.slabs, 1);
      const auto copies_below = [&](int stage) { return job.config.zero.stage < stage ? holders : groups; };
      least.host_bytes += trained * 4 * (1 + moments);
      least.peak_by_purpose[Purpose::parameters] += with_padding * size_of(model.dtype) * copies_below(3);
      least.peak_by_purpose[Purpose::optimizer] += trained * 4 * moments * copies_below(1);
      // Each holder but its owner sends an element's gradient and is sent its weight, in 2 bytes or more.
      least.bytes_sent_per_step += trained * 4 * (holders - 1);
    }
    RankPrediction all;
    for (const RankPrediction& rank : prediction.ranks) {
      all.host_bytes += rank.host_bytes;
      all.bytes_sent_per_step += rank.bytes_sent_per_step;
      for (const Purpose purpose : {Purpose::parameters, Purpose::optimizer})
        all.peak_by_purpose[purpose] += rank.peak_by_purpose[purpose];
    }
    REQUIRE(all.host_bytes == least.host_bytes);
    for (const Purpose purpose : {Purpose::parameters, Purpose::optimizer})
      REQUIRE(all.peak_by_purpose[purpose] >= least.peak_by_purpose[purpose]);
    REQUIRE(all.bytes_sent_per_step >= least.bytes_sent_per_step);
  }
  CHECK(most_ranks > 64);
}

TEST_CASE(
    "random jobs pass the verifier with offloading, NF4, fp8 and Muon, and keep off the device what they offload") {
  for (std::uint64_t seed = 0; seed < sweep_size(400, 3000); ++seed) {
    const RandomJob job = random_job(seed, Over::all_axes_and_savings);
    INFO("seed " << seed << "\n" << to_toml(job.config));
    const Plan plan = make_plan(job.config, job.compiled.profile, job.world_size);
    CHECK_NOTHROW(verify(plan, job.compiled));
    std::int64_t on_device = 0;
    std::int64_t on_disk = 0;
    for (const RankPrediction& rank : predict(plan, job.config, job.compiled.profile, false).ranks) {
      on_device += rank.peak_by_purpose[Purpose::optimizer];
      on_disk += rank.disk_bytes;
    }
    CHECK((job.config.offload.optimizer == Tier::device || on_device == 0));
    CHECK((job.config.offload.optimizer == Tier::disk) == (on_disk > 0));

    // Its step ends, no faster than its arithmetic allows, and never later for better links.
    Hardware hardware = load_hardware(seed % 2 == 0 ? "h100" : "cpu");
    hardware.processor.units = job.config.launch.nproc_per_node;
    const StepTime time = simulate(plan, job.config, job.compiled.profile, hardware);
    CHECK((time.mfu > 0 && time.mfu < 1));
    CHECK(time.compute_seconds + time.transfer_seconds <= time.seconds * (1 + 1e-9));
    hardware.efficiency.links *= 4;
    CHECK(simulate(plan, job.config, job.compiled.profile, hardware).seconds <= time.seconds * (1 + 1e-9));
  }
}
