#pragma once

// A hollow GPU: a library that is preloaded in place of the CUDA runtime, the driver, cuBLAS, cuDNN and NCCL. The real
// binary and the real LibTorch then make every call that they would make on an A100, and no kernel runs. It ends the
// process when a call breaks a rule, and logs the others. The host cannot touch the device's memory: that is a
// segfault.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <initializer_list>
#include <string>

// HOLLOW_GPUS is the number of GPUs, HOLLOW_GPU_SM=90 makes them H100s, and HOLLOW_GPU_FREE_MIB limits their memory.
// HOLLOW_GPU_HANG_<rank>="N TEXT" has that rank's Nth piece of work that starts with TEXT never end.

namespace hollow {

/// Appends a line to $HOLLOW_GPU_LOG/RANK.log.
void log(const std::string& line);
void require(bool holds, const char* rule);
/// Where the content of device memory is kept, once the range is known to lie in one allocation.
std::byte* content_of(const void* device_memory, std::size_t bytes);
bool is_on_device(const void* address);
/// Counts one piece of work on a stream.
void queue(cudaStream_t stream, const std::string& what);
/// Whether the stream has waited for all work so far on every other stream.
bool follows_everything(cudaStream_t stream);

}  // namespace hollow
