#include "engine/doctor/examination.hpp"

#include <sys/utsname.h>
#include <torch/headeronly/version.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "comm/cuda/nccl.hpp"
#include "engine/doctor/kernel_check.hpp"
#include "graph/gpu_attention.hpp"
#include "kernels/cpu/cpu_kernels.hpp"
#include "support/error.hpp"
#include "support/machine.hpp"
#include "support/text.hpp"
#include "support/wording.hpp"

namespace zt {
namespace {

constexpr std::string_view failed = "FAILED";
constexpr std::array checked_dtypes{DType::f32, DType::bf16, DType::f16};

/// Small whole numbers on the device, which every order of summation adds exactly.
class Numbers {
 public:
  template <class ValueAt>
  Numbers(Device& device, std::int64_t count, const ValueAt& value_at)
      : device_(device), count_(count), memory_(device.allocate(count * size_of(DType::f32))) {
    std::vector<float> values(count);
    for (std::int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(value_at(i));
    device.upload(std::as_bytes(std::span(values)), memory_.get());
  }

  [[nodiscard]] Elements elements() const { return {memory_.get(), DType::f32, count_}; }

  template <class ValueAt>
  [[nodiscard]] bool are(const ValueAt& value_at) const {
    std::vector<float> values(count_);
    device_.download(memory_.get(), std::as_writable_bytes(std::span(values)));
    for (std::int64_t i = 0; i < count_; ++i) {
      if (values[i] != static_cast<float>(value_at(i))) return false;
    }
    return true;
  }

 private:
  Device& device_;
  std::int64_t count_;
  std::shared_ptr<std::byte> memory_;
};

/// A row for each kernel and a column for each dtype, then what went wrong.
std::string kernel_table(Device& device, bool fp8) {
  std::vector<std::vector<KernelResult>> by_dtype;
  std::string table = fmt::format("  {:<20}", "");
  for (const DType dtype : checked_dtypes) {
    by_dtype.push_back(check_kernels(device, dtype, {.fp8 = fp8}));
    table += fmt::format("{:>9}", name_of(dtype));
  }
  std::string failures;
  for (std::size_t kernel = 0; kernel < by_dtype.front().size(); ++kernel) {
    table += fmt::format("\n  {:<20}", by_dtype.front()[kernel].kernel);
    for (const std::vector<KernelResult>& results : by_dtype) {
      const KernelResult& result = results[kernel];
      table +=
          fmt::format("{:>9}", result.failure.empty() ? fmt::format("ok {:.2f}", result.error) : std::string(failed));
      if (!result.failure.empty()) failures += fmt::format("  {}: {}\n", result.kernel, result.failure);
    }
  }
  if (!failures.empty()) failures += "  compile.mode = \"off\" trains with LibTorch's own ops instead\n";
  return table + "\n" + failures;
}

/// A product and one of our kernels, which are run, then recorded and replayed, then replayed.
bool replays_graphs(Device& device) {
  constexpr std::int64_t side = 64;
  const auto square = [](const Numbers& numbers) {
    return Matrix{numbers.elements().data, DType::f32, side, side, side};
  };
  const Numbers ones(device, side * side, [](std::int64_t) { return 1; });
  const Numbers sums(device, side * side, [](std::int64_t i) { return i; });
  const std::array<std::uintptr_t, 1> key{};
  for (int round = 0; round < 3; ++round) {
    device.replay(key, [&] {
      device.kernels().run(MatmulArgs{.out = square(sums), .a = square(ones), .b = square(ones), .accumulate = true});
      device.kernels().run(CombineArgs{.out = square(sums), .a = square(sums), .b = square(ones)});
    });
  }
  return sums.are([](std::int64_t i) { return i + (3 * (side + 1)); });
}

/// Names the first kind of transfer that gave this rank wrong values; empty if none did.
std::string_view wrong_transfer(Device& device, Communicator& communicator, int rank, int ranks) {
  constexpr std::int64_t part = 4096;
  const std::int64_t count = part * ranks;
  const auto value_on = [](std::int64_t member) {
    return [member](std::int64_t i) { return (i % 251) + (member % 7); };
  };
  std::int64_t offsets = 0;
  for (int member = 0; member < ranks; ++member) offsets += value_on(member)(0);
  const auto sum = [&](std::int64_t i) { return (ranks * value_on(0)(i)) + offsets; };
  // The others wait in the later transfers, so a rank goes on after a wrong result.
  std::string_view wrong;
  const auto judge = [&](std::string_view kind, bool right) { wrong = right || !wrong.empty() ? wrong : kind; };

  const Numbers reduced(device, count, value_on(rank));
  communicator.wait(communicator.all_reduce(Team::world, reduced.elements()));
  judge("all-reduce", reduced.are(sum));
  for (const std::int64_t skew : {0, 100}) {
    std::vector<std::int64_t> bounds{0};
    for (int member = 1; member <= ranks; ++member) bounds.push_back((member * part) - (member < ranks ? skew : 0));
    const Numbers numbers(device, count, value_on(rank));
    const Elements whole = numbers.elements();
    communicator.wait(
        communicator.reduce_scatter(Team::world, whole, whole.slice({bounds[rank], bounds[rank + 1]}), bounds));
    communicator.wait(
        communicator.all_gather(Team::world, whole.slice({bounds[rank], bounds[rank + 1]}), whole, bounds));
    judge(skew == 0 ? "reduce-scatter and all-gather" : "uneven reduce-scatter and all-gather", numbers.are(sum));
  }
  if (ranks > 1) {
    const int before = (rank + ranks - 1) % ranks;
    const Numbers sent(device, part, value_on(rank));
    const std::array sends{Parcel{sent.elements(), (rank + 1) % ranks}};
    const Numbers received(device, part, [](std::int64_t) { return -1; });
    const std::array receives{Parcel{received.elements(), before}};
    communicator.wait(communicator.exchange(Team::world, sends, receives));
    judge("send and receive", received.are(value_on(before)));
  }
  return wrong;
}

/// Rank 0's findings, and those of each other rank that found a fault.
void add_findings(Examination& examination, Session& session, const std::string& own) {
  const std::vector<std::string> findings = session.gather_all(own);
  for (std::size_t rank = 0; rank < findings.size(); ++rank) {
    const bool fault = findings[rank].find(failed) != std::string::npos;
    if (rank == 0 || fault) examination.report += findings[rank];
    examination.sound = examination.sound && !fault;
  }
}

}  // namespace

std::string report_line(std::string_view topic, std::string_view text) {
  return fmt::format("{:<12}{}\n", topic, text);
}

std::string describe_machine(const CudaSurvey& survey) {
  utsname system{};
  ::uname(&system);
  std::string text = report_line("zerotrain", fmt::format("{}, built {} CUDA by GCC {}", ZT_VERSION,
                                                          survey.built_with_cuda ? "with" : "without", __VERSION__));
  text += report_line("LibTorch", TORCH_VERSION);
  if (survey.built_with_cuda) {
    const std::string driver =
        survey.driver_version.empty() ? "no driver" : "driver for up to " + survey.driver_version;
    text += report_line("CUDA", fmt::format("{}, {}, NCCL {}", survey.runtime_version, driver, nccl_version()));
  }
  text += report_line("system", fmt::format("{} {} on {}", system.sysname, system.release, system.machine));
  text += report_line("CPU", fmt::format("{} usable cores, {}, {} of memory", usable_cores(), chosen_instruction_set(),
                                         format_bytes(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE))));
  for (std::size_t index = 0; index < survey.gpus.size(); ++index) {
    const Gpu& gpu = survey.gpus[index];
    text += report_line(fmt::format("GPU {}", index),
                        fmt::format("{}, {}, compute capability {}.{}", gpu.name, format_bytes(gpu.memory_bytes),
                                    gpu.compute_capability / 10, gpu.compute_capability % 10));
  }
  if (survey.gpus.empty()) text += report_line("GPU", survey.gpu_present ? "present, but not usable" : "none");
  return text;
}

Examination examine(Session& session, bool cuda) {
  const RankEnvironment& place = session.environment();
  const std::unique_ptr<Device> device =
      cuda ? make_cuda_device(place.local_rank, {.graphs = true}) : make_cpu_device(1);
  const std::string where = fmt::format("rank {}, {}", place.rank, device->name());
  Examination examination;

  // A node's ranks share its processor, so one of them checks that.
  std::string kernels;
  if (cuda || place.local_rank == 0) {
    kernels =
        report_line("kernels", where + ": largest error against ATen, as a share of the tolerance") +
        kernel_table(*device, !cuda || survey_cuda().gpus.at(place.local_rank).compute_capability >= first_with_fp8);
  }
  add_findings(examination, session, kernels);
  if (cuda) {
    add_findings(examination, session,
                 report_line("graphs", replays_graphs(*device) ? "ok" : fmt::format("{} on {}", failed, where)));
  }

  std::vector<int> world(place.world_size);
  std::iota(world.begin(), world.end(), 0);
  const std::unique_ptr<Communicator> communicator =
      session.connect({world, {}, {}, {}}, cuda ? std::optional(place.local_rank) : std::nullopt);
  session.set_activity(RankPhase::connecting);
  const std::string_view wrong = wrong_transfer(*device, *communicator, place.rank, place.world_size);
  const std::string passed = fmt::format("ok: a round trip of each collective on {}{}",
                                         counted(place.world_size, "rank"), cuda ? ", over NCCL" : "");
  add_findings(examination, session,
               report_line("transfers", wrong.empty() ? passed : fmt::format("{} on {}: {}", failed, where, wrong)));
  return examination;
}

}  // namespace zt
