#pragma once

#include <functional>
#include <string_view>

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

}  // namespace zt
