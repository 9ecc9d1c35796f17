#pragma once

#include <cstring>
#include <memory>

#include "engine/cuda/gpu_kernels.hpp"
#include "tests/engine/late_device.hpp"

namespace zt {

/// The host's memory, with the GPU's kernels running in the emulator. Only one thread may use such devices at a time.
class EmulatedGpu : public test::LateDevice {
 public:
  explicit EmulatedGpu(std::int64_t workspace_bytes = cuda::workspace_bytes, const GpuTarget& target = {})
      : workspace_(LateDevice::allocate(workspace_bytes)),
        kernels_(make_gpu_kernels(
            {{}, {nullptr, {workspace_.get(), DType::f32, workspace_bytes / 4}, /*multiprocessors=*/2}, target})) {
    std::memset(workspace_.get(), 0xff, workspace_bytes);
  }

  [[nodiscard]] std::string name() const override { return "an emulated GPU"; }
  Kernels& kernels() override { return *kernels_; }

 private:
  std::shared_ptr<std::byte> workspace_;
  std::unique_ptr<Kernels> kernels_;
};

}  // namespace zt
