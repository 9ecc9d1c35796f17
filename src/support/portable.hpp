#pragma once

/// ZT_PORTABLE marks arithmetic that the CPU and the CUDA kernels share, and ZT_IN_KERNEL such code that only kernels
/// call.
#ifdef __CUDACC__
#define ZT_PORTABLE __host__ __device__ inline
#define ZT_IN_KERNEL __device__ __forceinline__
#else
#define ZT_PORTABLE inline
#define ZT_IN_KERNEL inline
#endif
