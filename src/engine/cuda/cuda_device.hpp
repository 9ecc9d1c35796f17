#pragma once

// NVIDIA GPUs as a Device. A binary built without CUDA has all of this too, and answers that it sees no GPU.

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "config/config.hpp"
#include "engine/device.hpp"

namespace zt {

struct Gpu {
  std::string name;
  std::int64_t memory_bytes = 0;
  int compute_capability = 0;  ///< 80 for 8.0.
  int multiprocessors = 0;
  std::int64_t shared_bytes = 0;  ///< The most shared memory that a block can have.
};

/// What this binary can do with this machine's GPUs.
struct CudaSurvey {
  bool built_with_cuda = false;
  bool gpu_present = false;  ///< The machine shows this process an NVIDIA GPU, whether or not CUDA works.
  std::vector<Gpu> gpus;     ///< Those that CUDA can use, by index.
  std::string failure;       ///< CUDA's own words for why there is none.
  std::string runtime_version;
  std::string driver_version;  ///< The newest CUDA that the driver runs; empty without a driver.
};

/// Asks the driver. It takes no memory on any GPU, but a process that has called it must exec after a fork.
CudaSurvey survey_cuda();

/// Whether this node's ranks train on GPUs. It is an InputError to ask for CUDA without a GPU or for more ranks
/// than GPUs, and to leave the choice open where a GPU exists and CUDA does not work.
bool uses_cuda(DeviceChoice choice, int local_world_size, const CudaSurvey& survey);

/// The same for this machine. With DeviceChoice::cpu it leaves the driver alone.
bool uses_cuda(DeviceChoice choice, int local_world_size);

/// Dense FLOP/s of the GPU of that name, or 0 if it is not known.
double peak_flops_of(const std::string& gpu_name, DType dtype, bool tf32 = false);

struct CudaOptions {
  bool deterministic = false;  ///< Give up speed for the same bits in every run.
  bool graphs = false;         ///< Device::replay records and replays CUDA graphs, and does not just do the work.
  int host_threads = 1;        ///< For Device::host_kernels.
};

/// GPU `index`. It becomes the calling thread's current device, and its stream the current one, so LibTorch's ops and
/// NCCL queue behind the kernels. Use it from that thread only, and make it before the communicator.
std::unique_ptr<Device> make_cuda_device(int index, const CudaOptions& options);

/// From now on, this process's GPUs round the operands of fp32 products to TF32.
void allow_tf32();

}  // namespace zt
