#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "kernels/kernels.hpp"

namespace zt {

/// What the kernels need from the layers above them.
struct CpuServices {
  /// Results may depend on this, but never on how `parallel_for` spreads the parts.
  int threads = 1;
  /// Calls work(0) to work(parts - 1), side by side, and returns when all have. `parts` is 2 to `threads`.
  std::function<void(int parts, const std::function<void(int)>& work)> parallel_for;
  /// One of cpu_instruction_sets(), or empty for the chosen one.
  std::string_view instruction_set;
};

/// Those that both this processor and this build have, the best first: "AVX-512 BF16", "AVX-512", "AVX2", "portable".
std::vector<std::string_view> cpu_instruction_sets();
/// The best, or the one that ZEROTRAIN_CPU_INSTRUCTIONS names.
std::string_view chosen_instruction_set();

/// An object serves one calling thread at a time, and shares nothing with any other.
std::unique_ptr<Kernels> make_cpu_kernels(const CpuServices& services);

}  // namespace zt
