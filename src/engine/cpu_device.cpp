#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <functional>
#include <new>

#include "engine/device.hpp"
#include "kernels/cpu/cpu_kernels.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "support/wording.hpp"

namespace zt {
namespace {

void* allocate_aligned(std::int64_t bytes) {
  void* memory = nullptr;
  if (::posix_memalign(&memory, alignment_bytes, bytes) == 0) return memory;
  throw RunError("out of memory while allocating {}; run with --dry-run --device-memory SIZE for settings that fit",
                 format_bytes(bytes));
}

/// Serves all of the process's CPU tensors, LibTorch's included, and counts them. LibTorch has room for one.
class CountingAllocator final : public c10::Allocator {
 public:
  static CountingAllocator& instance() {
    // Never destroyed, because LibTorch frees tensors until the process is gone.
    static auto* const allocator = [] {
      auto* made = new CountingAllocator();
      c10::SetCPUAllocator(made, /*priority=*/1);
      return made;
    }();
    return *allocator;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    void* data = bytes == 0 ? nullptr : acquire(bytes);
    return {data, data, &release, c10::Device(c10::kCPU)};
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* into, const void* from, std::size_t bytes) const override { std::memcpy(into, from, bytes); }

  AllocatorCounts take_counts() { return {peak_bytes_.exchange(live_bytes_), allocations_.exchange(0)}; }

 private:
  void* acquire(std::size_t bytes) {
    // The size stands in a header, so that what is counted does not depend on how malloc rounds.
    void* const header = allocate_aligned(alignment_bytes + static_cast<std::int64_t>(bytes));
    const std::int64_t live = live_bytes_ += *new (header) std::int64_t(static_cast<std::int64_t>(bytes));
    std::int64_t peak = peak_bytes_;
    while (live > peak && !peak_bytes_.compare_exchange_weak(peak, live)) {
    }
    ++allocations_;
    return static_cast<std::byte*>(header) + alignment_bytes;
  }

  static void release(void* data) {
    if (data == nullptr) return;
    void* const header = static_cast<std::byte*>(data) - alignment_bytes;
    instance().live_bytes_ -= *static_cast<std::int64_t*>(header);
    std::free(header);
  }

  std::atomic<std::int64_t> live_bytes_ = 0;
  std::atomic<std::int64_t> peak_bytes_ = 0;
  std::atomic<std::int64_t> allocations_ = 0;
};

/// Products stride through weights and activations, and miss the TLB far less on huge pages.
void prefer_huge_pages(std::byte* data, std::int64_t bytes) {
  constexpr std::int64_t huge_page_bytes = std::int64_t{2} << 20U;
  const auto address = static_cast<std::int64_t>(reinterpret_cast<std::intptr_t>(data));
  const std::int64_t skipped = round_up(address, huge_page_bytes) - address;
  const std::int64_t whole = (bytes - skipped) / huge_page_bytes * huge_page_bytes;
  if (whole > 0) ::madvise(data + skipped, whole, MADV_HUGEPAGE);
}

/// Runs on OpenMP's threads, as LibTorch does. The team keeps its size, since some runtimes end the threads left over.
void side_by_side(int threads, int parts, const std::function<void(int)>& work) {
  std::exception_ptr error;
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int part = 0; part < parts; ++part) {
    try {
      work(part);
    } catch (...) {
#pragma omp critical
      error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads) : threads_(threads), kernels_(make_host_kernels(threads)) {
    at::set_num_threads(threads);
  }

  [[nodiscard]] DeviceAddress address() const override { return {}; }
  [[nodiscard]] std::string name() const override {
    return fmt::format("CPU ({}, {})", chosen_instruction_set(), counted(threads_, "thread"));
  }
  [[nodiscard]] double peak_flops(DType /*dtype*/) const override { return 0; }
  Kernels& kernels() override { return *kernels_; }

  std::shared_ptr<std::byte> allocate(std::int64_t bytes) override {
    auto* data = static_cast<std::byte*>(allocator_.raw_allocate(bytes));
    prefer_huge_pages(data, bytes);
    return {data, allocator_.raw_deleter()};
  }
  AllocatorCounts take_counts() override { return allocator_.take_counts(); }

  void upload(std::span<const std::byte> from, void* into) override { std::memcpy(into, from.data(), from.size()); }
  void download(const void* from, std::span<std::byte> into) override { std::memcpy(into.data(), from, into.size()); }
  void synchronize() override {}

  std::shared_ptr<std::byte> allocate_on_host(std::int64_t bytes) override {
    auto* data = static_cast<std::byte*>(allocate_aligned(bytes));
    prefer_huge_pages(data, bytes);
    return {data, std::free};
  }
  Kernels& host_kernels() override { return *kernels_; }
  MoveId start(const Move& move) override {
    const Matrix into = as_row(move.into);
    if (into.columns > 0) kernels_->run(CombineArgs{into, as_row(move.from), move.adds ? into : Matrix{}});
    return {};
  }
  void wait(MoveId /*move*/) override {}

  void replay(std::span<const std::uintptr_t> /*key*/, const std::function<void()>& work) override { work(); }

 private:
  CountingAllocator& allocator_ = CountingAllocator::instance();
  int threads_;
  std::unique_ptr<Kernels> kernels_;
};

}  // namespace

std::unique_ptr<Kernels> make_host_kernels(int threads) {
  return make_cpu_kernels({.threads = threads, .parallel_for = std::bind_front(side_by_side, threads)});
}

std::unique_ptr<Device> make_cpu_device(int threads) { return std::make_unique<CpuDevice>(threads); }

}  // namespace zt
