#include "engine/doctor/kernel_check.hpp"

#include <ATen/core/grad_mode.h>

#include <array>
#include <limits>

#include "engine/ops/all.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

struct Check {
  const char* kernel;
  void (*run)(Trial&, int variant);
  bool outside_units = false;  ///< Whether the executor or the optimizer calls it, and so an eager run too.
};

template <class Args, class... Listed>
constexpr bool is_one_of = (std::is_same_v<Args, Listed> || ...);

template <class... Args>
constexpr auto checks_for(For<std::variant<Args...>> /*kernels*/) {
  return std::array{Check{
      Args::name, [](Trial& trial, int variant) { check(For<Args>(), trial, variant); },
      is_one_of<Args, CombineArgs, AddSquaresArgs, AdamwArgs, SgdArgs, MomentumArgs, NormaliseArgs, ZeroArgs>}...};
}

constexpr std::array checks = checks_for(For<KernelCall>());

}  // namespace

std::vector<KernelResult> check_kernels(Device& device, DType dtype, KernelUse use) {
  const at::AutoGradMode with_gradients(true);
  std::vector<KernelResult> results;
  for (const Check& check : checks) {
    if ((use.eager && !check.outside_units) || (!use.fp8 && check.kernel == std::string_view(Fp8ProductArgs::name)))
      continue;
    KernelResult& result = results.emplace_back(KernelResult{check.kernel});
    try {
      for (const Spacing spacing : {Spacing::dense, Spacing::strided, Spacing::ragged}) {
        Trial trial(device, dtype, spacing, result);
        check.run(trial, static_cast<int>(spacing));
      }
    } catch (const std::exception& error) {
      // LibTorch's errors go on with a stack trace.
      const std::string_view text = error.what();
      result.failure = text.substr(0, text.find('\n'));
      result.error = std::numeric_limits<double>::infinity();
    }
  }
  return results;
}

void require_sound_kernels(Device& device, DType dtype, KernelUse use) {
  if (environment_variable("ZEROTRAIN_SKIP_KERNEL_CHECK") == "1") return;
  std::vector<KernelResult> failed = check_kernels(device, dtype, use);
  std::erase_if(failed, [](const KernelResult& result) { return result.failure.empty(); });
  if (failed.empty()) return;
  throw RunError(
      "the fused kernel {} does not match its definition on {}: {}{}; {}, and run `zerotrain doctor` for a full report",
      failed.front().kernel, device.name(), failed.front().failure,
      failed.size() == 1 ? "" : fmt::format(" (and {} more kernels fail)", failed.size() - 1),
      use.eager ? R"(even compile.mode = "off" needs it, so use another device)"
                : R"(set compile.mode = "off" to train with LibTorch's own ops)");
}

}  // namespace zt
