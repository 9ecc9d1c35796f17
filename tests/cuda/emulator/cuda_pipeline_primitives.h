#pragma once

// Stands in for CUDA's header of this name.

#include "cuda_runtime.h"

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's own names.
inline void __pipeline_memcpy_async(void* into, const void* from, std::size_t /*sixteen*/) {
  emulator::queue_copy(into, from);
}
inline void __pipeline_commit() {}
inline void __pipeline_wait_prior(std::size_t /*none*/) { emulator::finish_copies(); }
// NOLINTEND(bugprone-reserved-identifier)
