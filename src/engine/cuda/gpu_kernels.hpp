#pragma once

#include <array>
#include <memory>
#include <optional>

#include "engine/cuda/attention_routes.hpp"

namespace zt {

/// A 16-bit product with a long and odd side, such as GPT-2's 50,257 logits, as one that cuBLAS does at full speed and
/// a sliver. Nothing if the product gains nothing by that.
std::optional<std::array<MatmulArgs, 2>> split_off_ragged_edge(const MatmulArgs& args);

/// Our CUDA kernels, with LibTorch's products and attention. Nothing here calls CUDA itself, so the tests run it on the
/// host.
std::unique_ptr<Kernels> make_gpu_kernels(const GpuContext& gpu);

}  // namespace zt
