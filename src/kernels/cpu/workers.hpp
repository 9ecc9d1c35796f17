#pragma once

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <vector>

#include "kernels/cpu/services.hpp"
#include "support/numbers.hpp"

namespace zt {

/// One of `parts` nearly equal shares of [0, items), cut at multiples of `unit`.
Range share_of(std::int64_t items, int part, int parts, std::int64_t unit = 1);

/// A rank's threads and their scratch memory. Work is cut by its size alone, so timing cannot change a result.
class Workers {
 public:
  explicit Workers(const CpuServices& services);

  /// Into how many parts to cut `items` that each cost about as much as reading and writing `elements_each`.
  [[nodiscard]] int parts_for(std::int64_t items, std::int64_t elements_each) const;

  /// Calls work(part) for every part. Meanwhile subnormal floats, which slow some processors a hundredfold, are zero.
  template <class Work>
  void run(int parts, const Work& work) const {
    run_parts(parts, std::cref(work));  // A std::function holds a reference without allocating.
  }

  /// Calls work(range, part) for shares of [0, items), and returns the number of parts.
  template <class Work>
  int split(std::int64_t items, std::int64_t elements_each, const Work& work) const {
    const int parts = parts_for(items, elements_each);
    run(parts, [&](int part) { work(share_of(items, part, parts), part); });
    return parts;
  }

  /// Room for `count` values, which stay as they are until the part asks for more than it has had.
  template <class T = float>
  T* scratch(int part, std::int64_t count) {
    return static_cast<T*>(scratch_bytes(part, count * static_cast<std::int64_t>(sizeof(T))));
  }

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };
  struct Scratch {
    std::unique_ptr<void, Free> memory;
    std::int64_t bytes = 0;
  };

  void run_parts(int parts, const std::function<void(int)>& work) const;
  void* scratch_bytes(int part, std::int64_t bytes);

  decltype(CpuServices::parallel_for) parallel_for_;
  std::vector<Scratch> scratch_;  ///< One for each thread.
};

}  // namespace zt
