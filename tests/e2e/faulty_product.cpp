// Preloaded, it makes LibTorch's products of one shape a little too large on one rank: FAULT="RANK ROWS COLUMNS".
#include <dlfcn.h>

#include <cstdlib>
#include <string>

extern "C" void sgemm_(const char* a_form, const char* b_form, const int* m, const int* n, const int* k,
                       const float* alpha, const float* a, const int* a_stride, const float* b, const int* b_stride,
                       const float* beta, float* out, const int* out_stride) {
  static const auto real = reinterpret_cast<decltype(&sgemm_)>(dlsym(RTLD_NEXT, "sgemm_"));
  const char* rank = std::getenv("RANK");
  const char* fault = std::getenv("FAULT");
  const bool strikes =
      rank != nullptr && fault != nullptr && fault == rank + (" " + std::to_string(*n) + " " + std::to_string(*m));
  const float scale = *alpha * (strikes ? 1.02F : 1);
  real(a_form, b_form, m, n, k, &scale, a, a_stride, b, b_stride, beta, out, out_stride);
}
