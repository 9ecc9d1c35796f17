#pragma once

// An emulated GPU with a real one's manners. The host cannot touch its memory (that is a segfault), its kernels refuse
// the host's memory, and a replay repeats the recorded calls with their old arguments.

#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <map>
#include <mutex>
#include <vector>

#include "emulated_gpu.hpp"
#include "engine/cuda/host_link.hpp"
#include "support/error.hpp"

namespace zt {

class FencedGpu final : public EmulatedGpu, private Kernels {
 public:
  /// A job of several ranks needs the fence open, since the tests' communicator works on the host.
  explicit FencedGpu(bool open = false) : open_(open) { expect(memory_ != MAP_FAILED, "the test can reserve memory"); }
  FencedGpu(const FencedGpu&) = delete;
  FencedGpu& operator=(const FencedGpu&) = delete;
  ~FencedGpu() override { ::munmap(memory_, capacity); }

  Kernels& kernels() override { return *this; }
  std::shared_ptr<std::byte> allocate(std::int64_t bytes) override {
    std::byte* const data = memory_ + std::exchange(used_, used_ + round_up(bytes, alignment_bytes));
    expect(used_ <= capacity, "the test's job is tiny");
    return {data, [](std::byte*) {}};
  }
  void upload(std::span<const std::byte> from, void* into) override {
    expect(recording_ == nullptr, "a graph does not copy from the host");
    require_own(into);
    on_device([&] { EmulatedGpu::upload(from, into); });
  }
  void download(const void* from, std::span<std::byte> into) override {
    require_own(from);
    on_device([&] { EmulatedGpu::download(from, into); });
  }
  void replay(std::span<const std::uintptr_t> key, const std::function<void()>& work) override {
    const auto [graph, is_new] = graphs_.try_emplace({key.begin(), key.end()});
    if (is_new) {
      recording_ = &graph->second;
      work();
      recording_ = nullptr;
    }
    for (const auto& call : graph->second) on_device(call);
  }

 private:
  using Graph = std::vector<std::function<void()>>;
  static constexpr std::int64_t capacity = 16 << 20;

  void require_own(const void* address) const {
    if (address != nullptr && (address < memory_ || address >= memory_ + used_)) {
      throw RunError("the device was handed the host's memory");
    }
  }

  void on_device(const std::function<void()>& work) {
    static std::mutex emulator;
    const std::scoped_lock lock(emulator);
    ::mprotect(memory_, capacity, PROT_READ | PROT_WRITE);
    work();
    if (!open_) ::mprotect(memory_, capacity, PROT_NONE);
  }

  void carry_out(const Move& move) override {
    require_own((move.to_host ? move.from : move.into).data);
    on_device([&] { link_.wait(link_.start(move)); });
  }

  void run(const KernelCall& call) override {
    const auto require_all_own = [&](const auto& args) {
      for (const void* address : args.addresses()) require_own(address);
    };
    std::visit(require_all_own, call);
    const auto work = [=, this] { EmulatedGpu::kernels().run(call); };
    recording_ != nullptr ? recording_->push_back(work) : on_device(work);
  }

  bool open_;
  std::byte* memory_ =
      static_cast<std::byte*>(::mmap(nullptr, capacity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  std::int64_t used_ = 0;
  std::map<std::vector<std::uintptr_t>, Graph> graphs_;
  Graph* recording_ = nullptr;
  static constexpr std::int64_t link_bytes = 3 * 4 * alignment_bytes;  // So that a move has several pieces.
  CUstream_st stream_;
  HostLink link_{&stream_, link_bytes, [this] { return allocate(link_bytes); }};
};

}  // namespace zt
