// Stands in for cuda_device.cpp in a binary built without CUDA, where uses_cuda has already refused a GPU.

#include "engine/cuda/driver.hpp"
#include "support/error.hpp"

namespace zt {

CudaSurvey ask_cuda_driver() { return {}; }

std::unique_ptr<Device> make_cuda_device(int /*index*/, const CudaOptions& /*options*/) {
  throw RunError("this binary was built without CUDA");
}

void allow_tf32() {}

}  // namespace zt
