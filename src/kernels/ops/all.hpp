#pragma once

// The list of kernels. For each header here, the build compiles the source of that name in cpu/simd/ and in cuda/.

#include <variant>

#include "kernels/ops/activate.hpp"
#include "kernels/ops/add.hpp"
#include "kernels/ops/add_squares.hpp"
#include "kernels/ops/attention.hpp"
#include "kernels/ops/balance.hpp"
#include "kernels/ops/column_sum.hpp"
#include "kernels/ops/convolution.hpp"
#include "kernels/ops/cross_entropy.hpp"
#include "kernels/ops/decay.hpp"
#include "kernels/ops/decode.hpp"
#include "kernels/ops/delta_rule.hpp"
#include "kernels/ops/dropout.hpp"
#include "kernels/ops/embedding.hpp"
#include "kernels/ops/experts.hpp"
#include "kernels/ops/fp8_product.hpp"
#include "kernels/ops/grouped_product.hpp"
#include "kernels/ops/maximum.hpp"
#include "kernels/ops/muon.hpp"
#include "kernels/ops/norm.hpp"
#include "kernels/ops/pick.hpp"
#include "kernels/ops/preference.hpp"
#include "kernels/ops/product.hpp"
#include "kernels/ops/rotary.hpp"
#include "kernels/ops/route.hpp"
#include "kernels/ops/sinks.hpp"
#include "kernels/ops/update.hpp"
#include "kernels/ops/zero.hpp"

namespace zt {

/// One kernel's arguments. Each has the kernel's `name`, the `addresses` that it touches, and a `check` of what it
/// takes for granted, which reads those.
using KernelCall =
    std::variant<MatmulArgs, CombineArgs, ColumnSumArgs, EmbeddingArgs, EmbeddingBackwardArgs, NormArgs,
                 NormBackwardArgs, RotaryArgs, ActivationArgs, ActivationBackwardArgs, DropoutArgs, AttentionArgs,
                 AttentionBackwardArgs, SinksArgs, PickArgs, RouteArgs, RouteBackwardArgs, BalanceArgs, AssignArgs,
                 MoveRowsArgs, ExpertGateArgs, GroupedProductArgs, ConvolutionArgs, ConvolutionBackwardArgs, DecayArgs,
                 DeltaRuleArgs, DeltaRuleBackwardArgs, CrossEntropyArgs, PartialSoftmaxArgs, PartialCrossEntropyArgs,
                 PreferenceArgs, DecodeArgs, MaximumArgs, Fp8ProductArgs, AddSquaresArgs, AdamwArgs, SgdArgs,
                 MomentumArgs, NormaliseArgs, ZeroArgs>;

}  // namespace zt
