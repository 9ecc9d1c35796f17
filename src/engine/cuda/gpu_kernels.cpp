#include "engine/cuda/gpu_kernels.hpp"

#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/addmm.h>

#include <algorithm>
#include <optional>

#include "engine/aten.hpp"

namespace zt {
namespace {

/// cuBLAS has its fast 16-bit kernels only for multiples of this along memory.
constexpr std::int64_t tensor_core_multiple = 8;
/// Below this, a second launch costs more than a slower kernel.
constexpr std::int64_t smallest_split_size = 1024;

class GpuKernels final : public Kernels {
 public:
  explicit GpuKernels(const GpuContext& gpu) : gpu_(gpu) {}

  void run(const KernelCall& call) override {
    std::visit([this](const auto& args) { this->launch(args); }, call);
  }

 private:
  void launch(const MatmulArgs& args) {
    if (const auto parts = split_off_ragged_edge(args)) {
      for (const MatmulArgs& part : *parts) launch(part);
      return;
    }
    const at::Tensor a = operand(args.a, args.transpose_a);
    const at::Tensor b = operand(args.b, args.transpose_b);
    at::Tensor out = aten::view_of(args.out, gpu_.device);
    const bool widens = args.out.dtype != args.a.dtype;
    if (args.bias && !args.accumulate && !widens) {
      // cuBLASLt adds a one-dimensional bias as it stores.
      at::addmm_out(out, aten::view_of(args.bias, gpu_.device).select(0, 0), a, b, /*beta=*/1, args.alpha);
      return;
    }
    if (args.bias) {
      const Matrix in_every_row{args.bias.data, args.bias.dtype, args.out.rows, args.out.columns, /*stride=*/0};
      launch(CombineArgs{.out = args.out, .a = in_every_row, .b = args.accumulate ? args.out : Matrix{}});
    }
    // With beta = 0, cuBLAS does not read `out`, so a NaN there does no harm.
    const at::Scalar beta = args.accumulate || args.bias ? 1 : 0;
    if (widens) {
      at::addmm_out(out, out, a, b, /*out_dtype=*/at::kFloat, beta, args.alpha);
    } else {
      at::addmm_out(out, out, a, b, beta, args.alpha);
    }
  }

  /// cuBLAS takes fp8 only with the terms along memory, and through LibTorch it cannot add to its result.
  void launch(const Fp8ProductArgs& args) {
    const MatmulArgs& product = args.product;
    std::byte* room = args.room;
    const auto cast = [&](const Matrix& from, bool transposed, Fp8 if_gradient, const float* maximum) {
      const Fp8CastArgs one{from,
                            transposed,
                            fp8_format(args.kind == if_gradient),
                            maximum,
                            reinterpret_cast<std::uint8_t*>(room + alignment_bytes),
                            reinterpret_cast<float*>(room)};
      room += fp8_operand_bytes(from.rows, from.columns, true);
      cuda::run(gpu_.queue, one);
      const at::ScalarType type = args.kind == if_gradient ? at::kFloat8_e5m2 : at::kFloat8_e4m3fn;
      return std::pair(
          aten::view_of(one.into, type, one.lines() * one.depth(), gpu_.device).view({one.lines(), one.depth()}),
          aten::view_of(one.inverse_scale, at::kFloat, 1, gpu_.device).squeeze());
    };
    const auto [a, a_scale] = cast(product.a, product.transpose_a, Fp8::a_is_gradient, args.a_maximum);
    const auto [b, b_scale] = cast(product.b, !product.transpose_b, Fp8::b_is_gradient, args.b_maximum);
    const Matrix& out = product.out;
    const bool direct = !product.accumulate && out.rows == a.size(0) && out.columns == b.size(0) &&
                        out.stride == out.columns && has_aligned_rows(out) &&
                        (!product.bias || (out.dtype != DType::f32 && has_aligned_rows(product.bias)));
    at::Tensor sum = direct ? aten::view_of(out, gpu_.device) : a_scale.new_empty({a.size(0), b.size(0)});
    const auto bias =
        direct && product.bias ? std::optional(aten::view_of(product.bias, gpu_.device).select(0, 0)) : std::nullopt;
    at::_scaled_mm_out(sum, a, b.t(), a_scale, b_scale, bias, std::nullopt, sum.scalar_type());
    if (direct) return;
    const Matrix wide{sum.data_ptr(), DType::f32, out.rows, out.columns, sum.size(1)};
    if (product.bias)
      launch(CombineArgs{wide, wide, {product.bias.data, product.bias.dtype, out.rows, out.columns, /*stride=*/0}});
    launch(CombineArgs{out, wide, product.accumulate ? out : Matrix{}});
  }

  void launch(const AttentionArgs& args) { gpu_attention(gpu_, args); }
  void launch(const AttentionBackwardArgs& args) { gpu_attention_backward(gpu_, args); }
  void launch(DeltaRuleArgs args) {
    const at::Tensor room = make_room(args, false);
    cuda::run(gpu_.queue, args);
  }
  void launch(DeltaRuleBackwardArgs args) {
    const at::Tensor room = make_room(args.forward, true);
    cuda::run(gpu_.queue, args);
  }
  void launch(const auto& args) { cuda::run(gpu_.queue, args); }

  [[nodiscard]] at::Tensor make_room(DeltaRuleArgs& args, bool backward) const {
    at::Tensor room = aten::view_of(args.log_decay, gpu_.device).new_empty({args.sizes.gpu_floats(backward)});
    args.gpu_room = room.data_ptr<float>();
    return room;
  }

  [[nodiscard]] at::Tensor operand(const Matrix& matrix, bool transposed) const {
    const at::Tensor view = aten::view_of(matrix, gpu_.device);
    return transposed ? view.t() : view;
  }

  GpuContext gpu_;
};

}  // namespace

std::optional<std::array<MatmulArgs, 2>> split_off_ragged_edge(const MatmulArgs& args) {
  if (args.a.dtype == DType::f32 || !std::ranges::all_of(std::array{args.out, args.a, args.b}, has_aligned_rows)) {
    return std::nullopt;
  }
  // Rows, columns and terms of the product.
  const std::array<Range, 3> whole{
      {{0, args.out.rows}, {0, args.out.columns}, {0, args.transpose_a ? args.a.rows : args.a.columns}}};
  const std::array lies_along_memory{args.transpose_a, true, !args.transpose_a || args.transpose_b};
  for (std::size_t axis = 0; axis < whole.size(); ++axis) {
    const std::int64_t size = whole[axis].end;
    if (!lies_along_memory[axis] || size < smallest_split_size || size % tensor_core_multiple == 0) continue;
    const auto part = [&](Range range) {
      std::array<Range, 3> ranges = whole;
      ranges[axis] = range;
      const auto& [rows, columns, terms] = ranges;
      MatmulArgs cut = args;
      cut.out = args.out.block(rows, columns);
      cut.a = args.transpose_a ? args.a.block(terms, rows) : args.a.block(rows, terms);
      cut.b = args.transpose_b ? args.b.block(columns, terms) : args.b.block(terms, columns);
      cut.bias = args.bias && terms.begin == 0 ? args.bias.block({0, 1}, columns) : Matrix{};
      cut.accumulate = args.accumulate || terms.begin > 0;
      return cut;
    };
    const std::int64_t edge = size - (size % tensor_core_multiple);
    return std::array{part({0, edge}), part({edge, size})};
  }
  return std::nullopt;
}

std::unique_ptr<Kernels> make_gpu_kernels(const GpuContext& gpu) { return std::make_unique<GpuKernels>(gpu); }

}  // namespace zt
