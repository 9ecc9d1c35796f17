#pragma once

#include "kernels/cpu/workers.hpp"
#include "kernels/kernels.hpp"

namespace zt {

/// The kernels of one instruction set. They trust their arguments, which cpu_kernels.cpp has checked.
struct Routines {
  template <class Args>
  using Routine = void (*)(Workers&, const Args&);

  Routine<MatmulArgs> matmul;
  Routine<CombineArgs> combine;
  Routine<ColumnSumArgs> column_sum;
  Routine<EmbeddingArgs> embedding;
  Routine<EmbeddingArgs> embedding_backward;
  Routine<NormArgs> norm;
  Routine<NormBackwardArgs> norm_backward;
  Routine<RotaryArgs> rotary;
  Routine<ActivationArgs> activation;
  Routine<ActivationBackwardArgs> activation_backward;
  Routine<DropoutArgs> dropout;
  Routine<AttentionArgs> attention;
  Routine<AttentionBackwardArgs> attention_backward;
  Routine<CrossEntropyArgs> cross_entropy;
  double (*sum_of_squares)(Workers&, Elements);
  Routine<UpdateArgs> adamw;
  Routine<UpdateArgs> sgd;
};

// The sources in simd/ are compiled once into each of these namespaces; all but the last exist on x86-64 alone.
namespace avx512_bf16 {
extern const Routines routines;
}
namespace avx512 {
extern const Routines routines;
}
namespace avx2 {
extern const Routines routines;
}
namespace portable {
extern const Routines routines;
}

}  // namespace zt
