#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>

#include "plan/time/simulator.hpp"
#include "plan/time/speeds.hpp"
#include "tests/plan/synthetic.hpp"

using namespace zt;
using Catch::Approx;

namespace {

constexpr double boundless = 1e9;
constexpr double flops_per_second = 1e6;
constexpr synthetic::Shape shape{.blocks = 8, .hidden = 64, .intermediate = 128, .free_ends = true};

/// Only its products take time, and whatever a test slows down.
Hardware ideal() {
  return {.cuda = true,
          .teraflops = {.fp32 = flops_per_second / 1e12},
          .memory = {.gigabytes_per_second = boundless},
          .efficiency = {.overlap = 1},
          .node = {boundless},
          .network = {boundless},
          .host = {1, boundless, boundless, boundless}};
}

StepTime time_of(Config config, int ranks, const Hardware& hardware, const synthetic::Shape& of = shape) {
  const ModelProfile model = synthetic::model(of);
  if (config.launch.nproc_per_node == 1) config.launch.nproc_per_node = ranks;
  return simulate(make_plan(config, model, ranks), config, model, hardware);
}

double block_seconds() {
  return 3 * synthetic::model(shape).units.at(1).phases[Phase::forward].flops / flops_per_second;
}

double model_bytes() {
  double bytes = 0;
  for (const Parameter& parameter : synthetic::model(shape).parameters)
    bytes += 4 * static_cast<double>(parameter.elements());
  return bytes;
}

}  // namespace

TEST_CASE("with free transfers, a pipeline takes the time that its schedule is known for") {
  Config config = synthetic::config(1, 4, 8);
  const double stage = 2 * block_seconds();
  const StepTime plain = time_of(config, 4, ideal());
  CHECK(plain.seconds == Approx((8 + 3) * stage));
  CHECK(plain.compute_seconds == Approx(8 * stage));
  CHECK(plain.idle_seconds == Approx(3 * stage));
  config.pipeline.schedule = Schedule::interleaved;
  CHECK(time_of(config, 4, ideal()).seconds == Approx((8 + 1.5) * stage));
  synthetic::Shape split = shape;
  split.split_backward = true;
  CHECK(time_of(synthetic::config(1, 4, 8, split), 4, ideal(), split).seconds == Approx((8 + 1) * stage));
}

TEST_CASE("a transfer that is awaited at once adds its whole time, and one beside compute hides") {
  Hardware hardware = ideal();
  const double compute = 8 * block_seconds();
  // Four ranks each send three quarters of the model, which then takes a tenth of the compute.
  hardware.node.gigabytes_per_second = 0.75 * model_bytes() / (0.1 * compute) / 1e9;
  Config config = synthetic::config(2, 1, 4);
  config.zero.overlap_comm = false;
  const StepTime serial = time_of(config, 4, hardware);
  CHECK(serial.transfer_seconds == Approx((4 + 1) * 0.1 * compute).epsilon(0.02));
  CHECK(serial.seconds == Approx((4 * compute) + serial.transfer_seconds));
  config.zero.overlap_comm = true;
  const double hidden = time_of(config, 4, hardware).transfer_seconds;
  CHECK(hidden > 0.1 * compute);  // The gather after the update.
  CHECK(hidden < 0.15 * compute);
  hardware.efficiency.overlap = 0;
  CHECK(time_of(config, 4, hardware).seconds == Approx(serial.seconds));
}

TEST_CASE("only what leaves a node waits for the network") {
  Hardware hardware = ideal();
  hardware.network.gigabytes_per_second = model_bytes() / 1e9;
  Config config = synthetic::config(3, 1, 4);
  config.zero.overlap_comm = false;
  CHECK(time_of(config, 8, hardware).transfer_seconds < 1e-6);
  config.launch.nproc_per_node = 4;
  // Each micro-batch has about three passes over the model, and a node's four ranks share what leaves it.
  CHECK(time_of(config, 8, hardware).transfer_seconds == Approx(4 * 3 * 7.0 / 8 / 4).epsilon(0.05));
  config.zero.shard_size = 4;
  CHECK(time_of(config, 8, hardware).transfer_seconds == Approx(1.0 / 4).epsilon(0.05));
}

TEST_CASE("a ring takes a hop for each rank, and an all-reduce crosses the nodes by a tree") {
  Hardware hardware = ideal();
  hardware.node.latency_microseconds = 1e6;
  hardware.network.latency_microseconds = 1e8;
  const Speeds speeds(hardware, Config{});
  CHECK(speeds.ring({.ranks = 128, .on_node = 8}, 0) == Approx(112 + (15 * 100)));
  CHECK(speeds.all_reduce({.ranks = 128, .on_node = 8}, 0) == Approx(2 * (7 + (4 * 100))));
}

TEST_CASE("offloaded state waits for the host's memory, its link and its disk") {
  Config config = synthetic::config(1, 1, 1);
  config.offload.optimizer = Tier::disk;
  const double base = time_of(config, 1, ideal()).seconds;
  const auto added_by = [&](double Hardware::Host::* speed) {
    Hardware hardware = ideal();
    hardware.host.*speed = model_bytes() / 1e12;  // A pass takes 1000 s.
    return (time_of(config, 1, hardware).seconds - base) / 1000;
  };
  CHECK(added_by(&Hardware::Host::disk_gigabytes_per_second) == Approx(2 * 3).epsilon(0.02));
  CHECK(added_by(&Hardware::Host::link_gigabytes_per_second) == Approx(2).epsilon(0.02));
  CHECK(added_by(&Hardware::Host::memory_gigabytes_per_second) > 2 * 3);
}

TEST_CASE("ranks on a CPU share its cores") {
  Hardware cpu = ideal();
  cpu.cuda = false;
  cpu.processor = {.units = 4, .thread_efficiency = 0.8};
  const Config config = synthetic::config(1, 1, 1);
  const double one_core = 8 * block_seconds();
  CHECK(time_of(config, 4, cpu).seconds == Approx(one_core));
  CHECK(time_of(config, 8, cpu).seconds == Approx(2 * one_core));
  CHECK(time_of(config, 1, cpu).seconds == Approx(one_core / (4 * 0.8 * 0.8)));
}
