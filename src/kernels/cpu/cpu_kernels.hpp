#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "kernels/cpu/services.hpp"
#include "kernels/kernels.hpp"

namespace zt {

/// Those that both this processor and this build have, the best first: "AVX-512 BF16", "AVX-512", "AVX2", "portable".
std::vector<std::string_view> cpu_instruction_sets();
/// The best, or the one that ZEROTRAIN_CPU_INSTRUCTIONS names.
std::string_view chosen_instruction_set();

/// An object serves one calling thread at a time, and shares nothing with any other.
std::unique_ptr<Kernels> make_cpu_kernels(const CpuServices& services);

}  // namespace zt
