#include "kernels/cpu/cpu_kernels.hpp"

#include <fmt/ranges.h>
#include <hwy/targets.h>

#include <algorithm>

#include "kernels/cpu/workers.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace zt {

// The sources in simd/ are compiled once into each of these namespaces; all but the last exist on x86-64 alone.
using Dispatch = void(Workers&, const KernelCall&);
namespace avx512_bf16 {
Dispatch dispatch;
}
namespace avx512 {
Dispatch dispatch;
}
namespace avx2 {
Dispatch dispatch;
}
namespace portable {
Dispatch dispatch;
}

namespace {

struct InstructionSet {
  std::string_view name;
  Dispatch* dispatch = nullptr;
};

/// The best first. The order is fixed, and never found by timing, so that a run gives the same bits every time.
std::vector<InstructionSet> usable_instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  const auto add_if = [&](std::int64_t target, std::string_view name, Dispatch* dispatch) {
    if ((hwy::SupportedTargets() & target) != 0) sets.push_back({name, dispatch});
  };
  add_if(HWY_AVX3_ZEN4, "AVX-512 BF16", avx512_bf16::dispatch);
  add_if(HWY_AVX3, "AVX-512", avx512::dispatch);
  // Intel's processors have the bf16 instruction too, but it is slower there than widening to fp32.
  if (sets.size() == 1) add_if(HWY_AVX3_SPR, "AVX-512 BF16", avx512_bf16::dispatch);
  add_if(HWY_AVX2, "AVX2", avx2::dispatch);
#endif
  sets.push_back({"portable", portable::dispatch});
  return sets;
}

Dispatch* dispatch_named(std::string_view name) {
  const std::vector<InstructionSet> sets = usable_instruction_sets();
  const auto found = std::ranges::find(sets, name.empty() ? chosen_instruction_set() : name, &InstructionSet::name);
  expect(found != sets.end(), "the instruction set is one of cpu_instruction_sets()");
  return found->dispatch;
}

class CpuKernels final : public Kernels {
 public:
  explicit CpuKernels(const CpuServices& services)
      : workers_(services), dispatch_(dispatch_named(services.instruction_set)) {}

  void run(const KernelCall& call) override {
    const auto require = [](bool holds, const char* promise) { expect(holds, promise); };
    std::visit([&](const auto& args) { args.check(require); }, call);
    dispatch_(workers_, call);
  }

 private:
  Workers workers_;
  Dispatch* dispatch_;
};

}  // namespace

std::vector<std::string_view> cpu_instruction_sets() {
  const std::vector<InstructionSet> sets = usable_instruction_sets();
  std::vector<std::string_view> names(sets.size());
  std::ranges::transform(sets, names.begin(), &InstructionSet::name);
  return names;
}

std::string_view chosen_instruction_set() {
  const std::vector<std::string_view> sets = cpu_instruction_sets();
  const std::optional<std::string> asked = environment_variable("ZEROTRAIN_CPU_INSTRUCTIONS");
  for (const std::string_view set : sets) {
    if (!asked || lower_case(set) == lower_case(*asked)) return set;
  }
  throw InputError("ZEROTRAIN_CPU_INSTRUCTIONS: this processor cannot run {}; unset it, or choose one of {}",
                   shell_word(asked.value_or("")), fmt::join(sets, ", "));
}

std::unique_ptr<Kernels> make_cpu_kernels(const CpuServices& services) {
  return std::make_unique<CpuKernels>(services);
}

}  // namespace zt
