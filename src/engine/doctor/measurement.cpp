// Each figure is the one under which the simulator's own rule gives the time that was measured.

#include "engine/doctor/measurement.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "config/hardware.hpp"
#include "engine/cuda/cuda_device.hpp"
#include "engine/doctor/examination.hpp"
#include "engine/doctor/probes.hpp"
#include "graph/gpu_attention.hpp"
#include "support/clock.hpp"
#include "support/error.hpp"
#include "support/machine.hpp"
#include "support/text.hpp"
#include "support/wording.hpp"

namespace zt {
namespace {

constexpr double tera = 1e12;
constexpr double giga = 1e9;
constexpr double micro = 1e-6;

/// Takes turns with all probes, so that a slow moment of the machine does not fall on one alone.
class Stopwatch {
 public:
  Stopwatch(Session& session, Device& device) : session_(session), device_(device) {}

  /// The mean time of each without its slowest turns, on the slowest rank. A rank that gives an empty probe idles.
  std::vector<double> time(const std::vector<Probe>& probes) {
    constexpr int rounds = 16;
    constexpr int rounds_counted = 12;
    constexpr double turn_seconds = 0.04;
    constexpr double most_repeats = 500;
    std::vector<int> repeats;
    for (const Probe& probe : probes) {
      turn(probe, 1);
      repeats.push_back(static_cast<int>(std::min(std::ceil(turn_seconds / slowest(turn(probe, 1))), most_repeats)));
    }
    std::vector<std::vector<double>> times(probes.size());
    for (int round = 0; round < rounds; ++round) {
      for (std::size_t i = 0; i < probes.size(); ++i) times[i].push_back(turn(probes[i], repeats[i]));
    }
    std::vector<double> means;
    for (std::vector<double>& all : times) {
      std::ranges::sort(all);
      means.push_back(slowest(std::reduce(all.begin(), all.begin() + rounds_counted) / rounds_counted));
    }
    return means;
  }

 private:
  double turn(const Probe& probe, int repeats) {
    device_.synchronize();
    session_.barrier();
    const Clock::time_point start = Clock::now();
    for (int i = 0; probe.run && i < repeats; ++i) probe.run();
    device_.synchronize();
    return seconds_since(start) / repeats;
  }

  double slowest(double own_seconds) {
    double most = 1e-9;
    for (const std::string& seconds : session_.gather_all(fmt::to_string(own_seconds)))
      most = std::max(most, std::stod(seconds));
    return most;
  }

  Session& session_;
  Device& device_;
};

class Measurer {
 public:
  Measurer(Session& session, Device& device, Hardware& hardware)
      : session_(session),
        device_(device),
        hardware_(hardware),
        probes_(device, device.kernels()),
        stopwatch_(session, device) {}

  void measure_kernels(const std::string& gpu_name) {
    const bool has_fp8 = hardware_.cuda && hardware_.processor.compute_capability >= first_with_fp8;
    const DType usual = hardware_.cuda ? DType::bf16 : DType::f32;
    enum : std::uint8_t { launch, stream, kernels, thin, fp32, bf16, fp16, experts, attention, fp32_attention, fp8 };
    std::vector<Probe> probes{probes_.launch(),
                              probes_.update(false),
                              probes_.block_kernels(usual),
                              probes_.linear_layers(usual, Probes::Rows::few),
                              probes_.linear_layers(DType::f32),
                              probes_.linear_layers(DType::bf16),
                              probes_.linear_layers(DType::f16),
                              probes_.experts(usual),
                              probes_.attention(DType::bf16),
                              probes_.attention(DType::f32)};
    if (has_fp8) probes.push_back(probes_.linear_layers(DType::bf16, Probes::Rows::many, true));
    std::vector<double> seconds = stopwatch_.time(probes);
    const double launch_seconds = seconds[launch];
    for (std::size_t i = 0; i < probes.size(); ++i)
      seconds[i] = std::max(seconds[i] - (probes[i].work.kernels * launch_seconds), seconds[i] / 2);

    // Few rows and many are two equations, for the rate of the arithmetic and that of its operands.
    const std::size_t wide = hardware_.cuda ? bf16 : fp32;
    const Work& few = probes[thin].work;
    const Work& many = probes[wide].work;
    const double per_byte = std::clamp(((seconds[thin] * many.flops) - (seconds[wide] * few.flops)) /
                                           ((few.bytes * many.flops) - (many.bytes * few.flops)),
                                       0.01 * seconds[wide] / many.bytes, 0.5 * seconds[wide] / many.bytes);
    const auto teraflops = [&](std::size_t i) {
      return probes[i].work.flops / std::max(seconds[i] - (per_byte * probes[i].work.bytes), seconds[i] / 2) / tera;
    };

    // A GPU's bf16 keeps the figure of its data sheet, so that MFU means what it does in a run.
    const double sheet = peak_flops_of(gpu_name, DType::bf16) / tera;
    const double share = sheet > 0 ? teraflops(bf16) / sheet : 1;
    Hardware::Teraflops& rates = hardware_.teraflops;
    rates = {.fp32 = teraflops(fp32) / share,
             .tf32 = hardware_.cuda ? teraflops(bf16) / share / 2 : 0,
             .bf16 = teraflops(bf16) / share,
             .fp16 = teraflops(fp16) / share,
             .fp8 = has_fp8 ? teraflops(fp8) / share : rates.fp8};
    const double bandwidth = probes[stream].work.bytes / seconds[stream];
    hardware_.processor.launch_microseconds = launch_seconds / micro;
    hardware_.memory.gigabytes_per_second = bandwidth / giga;
    hardware_.efficiency = {.products = share,
                            .fp8_products = share,
                            .experts = teraflops(experts) / (hardware_.cuda ? rates.bf16 : rates.fp32),
                            .attention = teraflops(attention) / rates.bf16,
                            .fp32_attention = teraflops(fp32_attention) / rates.fp32,
                            .kernels = probes[kernels].work.bytes / seconds[kernels] / bandwidth,
                            .operands = 1 / (per_byte * bandwidth),
                            .links = hardware_.efficiency.links,
                            .overlap = hardware_.efficiency.overlap};
  }

  /// A block's work on all of a node's cores at once, against that of one among the ranks.
  void measure_threads() {
    const int cores = usable_cores();
    if (cores == 1) return;
    const bool leads = session_.environment().local_rank == 0;
    const std::unique_ptr<Kernels> threaded = make_host_kernels(leads ? cores : 1);
    Probes together(device_, *threaded);
    const std::vector<double> seconds = stopwatch_.time({probes_.block(), leads ? together.block() : Probe{}});
    hardware_.processor.thread_efficiency =
        std::min(1.0, std::pow(seconds[0] / seconds[1] / cores, 1 / std::log2(cores)));
  }

  void measure_host() {
    const std::vector<Probe> probes{probes_.move(), probes_.update(true)};
    const std::vector<double> seconds = stopwatch_.time(probes);
    hardware_.host.link_gigabytes_per_second = probes[0].work.bytes / seconds[0] / giga / hardware_.efficiency.links;
    hardware_.host.memory_gigabytes_per_second = probes[1].work.bytes / seconds[1] / giga;
  }

  /// A node's ranks, and those with the same place on each node.
  void measure_links(std::optional<int> gpu) {
    const RankEnvironment& place = session_.environment();
    Teams teams(4);
    const std::vector<std::string> firsts = session_.gather_all(fmt::to_string(place.rank - place.local_rank));
    for (int rank = 0; rank < place.world_size; ++rank) {
      teams[0].push_back(rank);
      if (firsts[rank] == firsts[place.rank]) teams[2].push_back(rank);
      if (rank - std::stoi(firsts[rank]) == place.local_rank) teams[3].push_back(rank);
    }
    const std::unique_ptr<Communicator> communicator = session_.connect(teams, gpu);
    for (const auto& [team, link] : {std::pair(2, &hardware_.node), std::pair(3, &hardware_.network)}) {
      const int ranks = static_cast<int>(teams[team].size());
      if (session_.broadcast(ranks > 1 ? "several" : "").empty()) continue;
      const int member = static_cast<int>(std::ranges::find(teams[team], place.rank) - teams[team].begin());
      const std::vector<Probe> probes{probes_.ring(*communicator, static_cast<Team>(team), member, ranks, false),
                                      probes_.ring(*communicator, static_cast<Team>(team), member, ranks, true)};
      const std::vector<double> seconds = stopwatch_.time(probes);
      link->latency_microseconds = seconds[0] / probes[0].work.kernels / std::max(ranks - 1, 1) / micro;
      link->gigabytes_per_second =
          probes[1].work.bytes / std::max(seconds[1] - seconds[0], seconds[1] / 2) / giga / hardware_.efficiency.links;
    }
  }

 private:
  Session& session_;
  Device& device_;
  Hardware& hardware_;
  Probes probes_;
  Stopwatch stopwatch_;
};

std::string report_of(const Hardware& hardware, const Hardware& base) {
  const auto rate = [&](double teraflops) { return format_count(tera * teraflops * hardware.efficiency.products); };
  const char* each = hardware.cuda ? "a GPU" : "a core";
  std::string text =
      report_line("products", fmt::format("{} FLOP/s in fp32 and {} in bf16, on {}", rate(hardware.teraflops.fp32),
                                          rate(hardware.teraflops.bf16), each)) +
      report_line("memory", fmt::format("{:.3g} GB/s for {}", hardware.memory.gigabytes_per_second, each));
  for (const auto& [name, link] : {std::pair("node", &Hardware::node), std::pair("network", &Hardware::network)}) {
    const Link& own = hardware.*link;
    text += report_line(
        name, own.latency_microseconds == (base.*link).latency_microseconds
                  ? fmt::format("not measured, since no ranks meet there; the figures of {} stand", base.name)
                  : fmt::format("{:.3g} GB/s from each rank, and {:.0f} microseconds a hop",
                                own.gigabytes_per_second * hardware.efficiency.links, own.latency_microseconds));
  }
  return text;
}

}  // namespace

Measurement measure_hardware(Session& session, bool cuda) {
  const RankEnvironment& place = session.environment();
  const Gpu gpu = cuda ? survey_cuda().gpus.at(place.local_rank) : Gpu{};
  const Hardware base = load_hardware(cuda ? hardware_name_of(gpu.name, gpu.memory_bytes).value_or("h100") : "cpu");
  const int cores_of_rank = std::max(1, usable_cores() / place.ranks_on_machine);
  const std::unique_ptr<Device> device =
      cuda ? make_cuda_device(place.local_rank, {.host_threads = cores_of_rank}) : make_cpu_device(1);

  Hardware hardware = base;
  hardware.source = Hardware::Source::measured;
  hardware.processor.compute_capability = gpu.compute_capability;
  hardware.processor.units = cuda ? gpu.multiprocessors : usable_cores();
  if (cuda) hardware.memory.gibibytes = static_cast<double>(gpu.memory_bytes) / 0x1p30;
  if (const std::optional<MachineMemory> machine = machine_memory()) {
    const double gibibytes = static_cast<double>(machine->limit_bytes) / 0x1p30;
    (cuda ? hardware.host.gibibytes : hardware.memory.gibibytes) = gibibytes / (cuda ? place.local_world_size : 1);
  }
  Measurer measurer(session, *device, hardware);
  measurer.measure_kernels(gpu.name);
  cuda ? measurer.measure_host() : measurer.measure_threads();
  measurer.measure_links(cuda ? std::optional(place.local_rank) : std::nullopt);
  return {report_of(hardware, base),
          hardware_toml(
              hardware, base.name,
              fmt::format("Measured by `zerotrain doctor --measure` with {} on {}. What is left out is as in the base.",
                          counted(place.world_size, "rank"), device->name()))};
}

}  // namespace zt
