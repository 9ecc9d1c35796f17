#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <string_view>
#include <utility>

#include "engine/cuda/cuda_device.hpp"
#include "engine/cuda/driver.hpp"
#include "support/error.hpp"
#include "support/wording.hpp"

namespace zt {
namespace {

/// The fused kernels, bf16 and flash attention all start with Ampere.
constexpr int oldest_compute_capability = 80;

/// Whether there is a /dev/nvidiaN. The driver's version file would not do: containers without a GPU see it too.
bool has_gpu_node() {
  constexpr std::string_view prefix = "nvidia";
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/dev", ignored)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(prefix) && name.size() > prefix.size() &&
        name.find_first_not_of("0123456789", prefix.size()) == std::string::npos) {
      return true;
    }
  }
  return std::filesystem::exists("/usr/lib/wsl/lib/libcuda.so.1", ignored);
}

/// The usual ways to say "use no GPU".
bool gpus_are_hidden() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe)
  if (visible == nullptr) return false;
  const std::string_view list = visible;
  return list.empty() || list.starts_with('-') || list == "NoDevFiles";
}

[[noreturn]] void refuse_without_gpu(DeviceChoice choice, const CudaSurvey& survey) {
  const char* asked = choice == DeviceChoice::cuda ? R"(run.device = "cuda")" : R"(run.device = "auto")";
  const char* on_cpu = R"(set run.device = "cpu" to train on the CPU)";
  if (!survey.gpu_present) {
    throw InputError(
        "{}, but no NVIDIA GPU is visible here ({}); use a machine with one and check "
        "CUDA_VISIBLE_DEVICES, or {}",
        asked, survey.built_with_cuda ? survey.failure : "and this binary was built without CUDA", on_cpu);
  }
  if (!survey.built_with_cuda) {
    throw InputError(
        "{} and this machine has an NVIDIA GPU, but this binary was built without CUDA; run "
        "ZEROTRAIN_DEVICE=cuda scripts/zerotrain, or {}",
        asked, on_cpu);
  }
  throw InputError(
      "{} and this machine has an NVIDIA GPU, but CUDA does not work: {}; check that nvidia-smi runs and "
      "that the driver supports CUDA {} (scripts/zerotrain builds for the driver that it finds), or {}",
      asked, survey.failure, survey.runtime_version, on_cpu);
}

struct PeakFlops {
  std::string_view model;
  double fp32_teraflops;
  double half_teraflops;  ///< Dense, accumulating in fp32.
};

/// From NVIDIA's data sheets. The first match counts, so variants come before their family.
constexpr std::array known_gpus = std::to_array<PeakFlops>({
    {"GB200", 80, 2500},    {"B200", 75, 2250},        {"GH200", 67, 989},         {"H200 NVL", 60, 835},
    {"H200", 67, 989},      {"H100 NVL", 60, 835},     {"H100 PCIe", 51, 756},     {"H100", 67, 989},
    {"H800 PCIe", 51, 756}, {"H800", 67, 989},         {"A100", 19.5, 312},        {"A800", 19.5, 312},
    {"A40", 37.4, 149.7},   {"A30", 10.3, 165},        {"A10", 31.2, 125},         {"L40S", 91.6, 362},
    {"L40", 90.5, 181},     {"L4", 30.3, 121},         {"RTX A6000", 38.7, 154.8}, {"RTX 3090 Ti", 40, 80},
    {"RTX 3090", 35.6, 71}, {"RTX 4090", 82.6, 165.2}, {"RTX 5090", 104.8, 209.5},
});

}  // namespace

CudaSurvey survey_cuda() {
  CudaSurvey survey = ask_cuda_driver();
  survey.gpu_present = !survey.gpus.empty() || (has_gpu_node() && !gpus_are_hidden());
  return survey;
}

bool uses_cuda(DeviceChoice choice, int local_world_size, const CudaSurvey& survey) {
  if (choice == DeviceChoice::cpu) return false;
  if (survey.gpus.empty()) {
    if (choice == DeviceChoice::automatic && !survey.gpu_present) return false;
    refuse_without_gpu(choice, survey);
  }
  if (std::cmp_greater(local_world_size, survey.gpus.size())) {
    throw InputError(R"(this node has {} ranks, more than its {}, and each rank needs its own; use )"
                     R"(--nproc-per-node {}, check CUDA_VISIBLE_DEVICES, or set run.device = "cpu")",
                     local_world_size, counted(std::ssize(survey.gpus), "visible GPU"), survey.gpus.size());
  }
  for (int index = 0; index < local_world_size; ++index) {
    const Gpu& gpu = survey.gpus[index];
    if (gpu.compute_capability >= oldest_compute_capability) continue;
    throw InputError(R"(GPU {}, {}, has compute capability {}.{}, and zerotrain needs 8.0 (Ampere) or later; choose )"
                     R"(other GPUs with CUDA_VISIBLE_DEVICES, or set run.device = "cpu")",
                     index, gpu.name, gpu.compute_capability / 10, gpu.compute_capability % 10);
  }
  return true;
}

bool uses_cuda(DeviceChoice choice, int local_world_size) {
  return choice != DeviceChoice::cpu && uses_cuda(choice, local_world_size, survey_cuda());
}

double peak_flops_of(const std::string& gpu_name, DType dtype, bool tf32) {
  // Whole words only, or an A100 would pass for an A10.
  std::string words = " " + gpu_name + " ";
  std::ranges::replace(words, '-', ' ');
  const auto has = [&](std::string_view model) { return words.find(fmt::format(" {} ", model)) != std::string::npos; };
  // These bear a whole card's name and have a part of its speed.
  if (has("MIG") || has("Laptop")) return 0;
  for (const PeakFlops& gpu : known_gpus) {
    if (!has(gpu.model)) continue;
    // On each of these, TF32 has half the rate of 16 bits.
    if (dtype == DType::f32) return 1e12 * (tf32 ? gpu.half_teraflops / 2 : gpu.fp32_teraflops);
    return 1e12 * gpu.half_teraflops;
  }
  return 0;
}

}  // namespace zt
