#pragma once

#include <cstring>
#include <memory>

#include "engine/cuda/gpu_kernels.hpp"
#include "engine/device.hpp"

namespace zt {

/// The host's memory, with the GPU's kernels running in the emulator. Only one thread may use such devices at a time.
class EmulatedGpu : public Device {
 public:
  explicit EmulatedGpu(std::int64_t workspace_bytes = cuda::workspace_bytes, const GpuTarget& target = {})
      : workspace_(host_->allocate(workspace_bytes)),
        kernels_(make_gpu_kernels(
            {{}, {nullptr, {workspace_.get(), DType::f32, workspace_bytes / 4}, /*multiprocessors=*/2}, target})) {
    std::memset(workspace_.get(), 0xff, workspace_bytes);
  }

  [[nodiscard]] DeviceAddress address() const override { return {}; }
  [[nodiscard]] std::string name() const override { return "an emulated GPU"; }
  [[nodiscard]] double peak_flops(DType /*dtype*/) const override { return 0; }
  Kernels& kernels() override { return *kernels_; }
  std::shared_ptr<std::byte> allocate(std::int64_t bytes) override { return host_->allocate(bytes); }
  AllocatorCounts take_counts() override { return host_->take_counts(); }
  void upload(std::span<const std::byte> from, void* into) override { host_->upload(from, into); }
  void download(const void* from, std::span<std::byte> into) override { host_->download(from, into); }
  void synchronize() override {}
  void replay(std::span<const std::uintptr_t> /*key*/, const std::function<void()>& work) override { work(); }

 private:
  std::unique_ptr<Device> host_ = make_cpu_device(1);
  std::shared_ptr<std::byte> workspace_;
  std::unique_ptr<Kernels> kernels_;
};

}  // namespace zt
