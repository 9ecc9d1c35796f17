#include "engine/cuda/attention_routes.hpp"

#include <ATen/ops/_cudnn_attention_backward.h>
#include <ATen/ops/_cudnn_attention_forward.h>
#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>

#include <algorithm>
#include <array>
#include <limits>
#include <optional>

#include "engine/aten.hpp"
#include "engine/cuda/destinations.hpp"
#include "support/error.hpp"

namespace zt {
namespace {

using at::Tensor;

/// The memory-efficient kernels pad each row of the log-sum-exp to a multiple of this, with infinities.
constexpr std::int64_t efficient_row_multiple = 32;
/// Their sdp::CustomMaskType::CausalFromTopLeft.
constexpr std::int64_t efficient_causal_mask = 1;

AttentionProblem problem_of(const AttentionArgs& args) {
  return {.dtype = args.query.dtype,
          .rows = args.query.rows / args.sequence_length,
          .sequence_length = args.sequence_length,
          .heads = args.query.columns / args.head_dim,
          .kv_heads = args.key.columns / args.head_dim,
          .head_dim = args.head_dim,
          .window = args.window,
          .segments = args.segments.count,
          .drops = args.mask.probability > 0};
}

/// One call of LibTorch's attention: on all rows, or on one part of the segments.
class LibraryCall {
 public:
  LibraryCall(const GpuContext& gpu, const AttentionArgs& args, AttentionRoute route, std::int64_t part)
      : gpu_(gpu),
        args_(args),
        route_(route),
        problem_(problem_of(args)),
        length_(args.sequence_length),
        tokens_{0, args.query.rows} {
    if (const Segments& segments = args.segments; segments.count > 0) {
      const std::int64_t part_tokens = segments.rows_per_part * length_;
      tokens_ = overlap(tokens_, {part * part_tokens, (part + 1) * part_tokens});
      bounds_ =
          aten::view_of(segments.bounds + (part * (segments.count + 1)), at::kInt, segments.count + 1, gpu.device);
      length_ = segments.longest;
    }
    query_ = operand(args.query);
    key_ = operand(args.key);
    value_ = operand(args.value);
    out_ = operand(args.out);
    log_sum_exp_ = aten::view_of(args.log_sum_exp, gpu.device).slice(1, tokens_.begin, tokens_.end);
    if (!bounds_.defined()) log_sum_exp_ = log_sum_exp_.view({problem_.heads, problem_.rows, length_}).transpose(0, 1);
  }

  void forward() const {
    const OfferedDestinations offered({{query_, destination(args_.out, args_.out.columns)}});
    const auto [out, log_sum_exp] = attend();
    deliver(out, args_.out);
    log_sum_exp_.copy_(log_sum_exp.view(log_sum_exp_.sizes()));
  }

  void backward(const AttentionBackwardArgs& args) const {
    const OfferedDestinations offered({{query_, destination(args.query_gradient, args_.query.stride)},
                                       {key_, destination(args.key_gradient, args_.key.stride)},
                                       {value_, destination(args.value_gradient, args_.value.stride)}});
    const auto [for_query, for_key, for_value] = gradients(operand(args.out_gradient));
    deliver(for_query, args.query_gradient);
    deliver(for_key, args.key_gradient);
    deliver(for_value, args.value_gradient);
  }

 private:
  static constexpr std::optional<std::int64_t> none_ahead = 0;

  /// The output and the log-sum-exp.
  [[nodiscard]] std::pair<Tensor, Tensor> attend() const {
    if (route_ == AttentionRoute::cudnn) {
      const auto results = at::_cudnn_attention_forward(
          query_, key_, value_, /*attn_bias=*/{}, /*cum_seq_q=*/{}, /*cum_seq_k=*/{}, length_, length_,
          /*compute_log_sumexp=*/true, /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false, args_.scale);
      return {std::get<0>(results), std::get<1>(results)};
    }
    if (route_ == AttentionRoute::flash) {
      const std::optional<Tensor> bounds = bounds_.defined() ? std::optional(bounds_) : std::nullopt;
      const auto results =
          at::_flash_attention_forward(query_, key_, value_, bounds, bounds, length_, length_,
                                       /*dropout_p=*/0, /*is_causal=*/true,
                                       /*return_debug_mask=*/false, args_.scale, keys_to_the_left(), none_ahead);
      return {std::get<0>(results), std::get<1>(results)};
    }
    const auto results = at::_efficient_attention_forward(
        query_, for_each_head(key_), for_each_head(value_), /*bias=*/{}, /*cu_seqlens_q=*/{}, /*cu_seqlens_k=*/{},
        /*max_seqlen_q=*/{}, /*max_seqlen_k=*/{}, /*dropout_p=*/0, efficient_causal_mask, /*compute_log_sumexp=*/true,
        args_.scale);
    return {std::get<0>(results), std::get<1>(results).narrow(2, 0, length_)};
  }

  /// Of the query, the key and the value.
  [[nodiscard]] std::tuple<Tensor, Tensor, Tensor> gradients(const Tensor& for_out) const {
    const Tensor no_seed = log_sum_exp_.new_empty({}, at::kLong);
    if (route_ == AttentionRoute::cudnn) {
      return at::_cudnn_attention_backward(dense(for_out), query_, key_, value_, dense(out_),
                                           log_sum_exp_.contiguous().unsqueeze(3), no_seed, no_seed, /*attn_bias=*/{},
                                           /*cum_seq_q=*/{}, /*cum_seq_k=*/{}, length_, length_, /*dropout_p=*/0,
                                           /*is_causal=*/true, args_.scale);
    }
    if (route_ == AttentionRoute::flash) {
      return at::_flash_attention_backward(for_out, query_, key_, value_, out_, log_sum_exp_.contiguous(), bounds_,
                                           bounds_, length_, length_, /*dropout_p=*/0, /*is_causal=*/true, no_seed,
                                           no_seed, args_.scale, keys_to_the_left(), none_ahead);
    }
    const Tensor padded =
        log_sum_exp_.new_full({problem_.rows, problem_.heads, round_up(length_, efficient_row_multiple)},
                              std::numeric_limits<float>::infinity());
    padded.narrow(2, 0, length_).copy_(log_sum_exp_);
    const auto results = at::_efficient_attention_backward(
        for_out, query_, for_each_head(key_), for_each_head(value_), /*bias=*/{}, dense(out_), /*cu_seqlens_q=*/{},
        /*cu_seqlens_k=*/{}, length_, length_, padded, /*dropout_p=*/0, no_seed, no_seed, efficient_causal_mask,
        /*bias_requires_grad=*/false, args_.scale);
    return {std::get<0>(results), sum_over_group(std::get<1>(results)), sum_over_group(std::get<2>(results))};
  }

  /// [tokens, heads, head_dim] with segments, and otherwise [rows, sequence, heads, head_dim] in the route's order.
  [[nodiscard]] Tensor by_head(const Tensor& matrix) const {
    if (bounds_.defined()) return matrix.view({tokens_.size(), -1, args_.head_dim});
    return in_route_order(matrix.view({problem_.rows, length_, -1, args_.head_dim}));
  }
  /// cuDNN has the heads before the sequence. It is its own inverse.
  [[nodiscard]] Tensor in_route_order(const Tensor& tensor) const {
    return route_ == AttentionRoute::cudnn ? tensor.transpose(1, 2) : tensor;
  }
  [[nodiscard]] Tensor dense(const Tensor& tensor) const { return in_route_order(in_route_order(tensor).contiguous()); }

  [[nodiscard]] Matrix own_rows(const Matrix& matrix) const { return matrix.block(tokens_, {0, matrix.columns}); }
  [[nodiscard]] Tensor operand(const Matrix& matrix) const {
    return by_head(aten::view_of(own_rows(matrix), gpu_.device));
  }

  /// LibTorch keeps cuDNN's plans by the operands' strides alone, so the results' strides must follow from those:
  /// `cudnn_stride`. A result that is to lie otherwise, or unaligned, goes through other memory.
  [[nodiscard]] Tensor destination(const Matrix& result, std::int64_t cudnn_stride) const {
    if (has_aligned_rows(result) && (route_ != AttentionRoute::cudnn || result.stride == cudnn_stride))
      return operand(result);
    return by_head(query_.new_empty_strided({tokens_.size(), result.columns}, {cudnn_stride, 1}));
  }

  void deliver(const Tensor& result, const Matrix& whole) const {
    const Matrix into = own_rows(whole);
    if (result.data_ptr() == into.data) return;
    const Tensor rows = in_route_order(result).reshape({into.rows, into.columns});
    expect(rows.stride(1) == 1, "LibTorch's attention keeps a head's elements together");
    cuda::run(gpu_.queue,
              CombineArgs{.out = into, .a = {rows.data_ptr(), into.dtype, into.rows, into.columns, rows.stride(0)}});
  }

  /// Flash attention counts the keys to the query's left; -1 is all of them.
  [[nodiscard]] std::optional<std::int64_t> keys_to_the_left() const {
    return problem_.slides() ? args_.window - 1 : -1;
  }

  /// The memory-efficient kernels need a key head for each query head.
  [[nodiscard]] Tensor for_each_head(const Tensor& keys) const {
    if (group() == 1) return keys;
    return keys.unsqueeze(3).expand({-1, -1, -1, group(), -1}).contiguous().flatten(2, 3);
  }
  [[nodiscard]] Tensor sum_over_group(const Tensor& gradient) const {
    return group() == 1 ? gradient : gradient.reshape({problem_.rows, length_, -1, group(), args_.head_dim}).sum(3);
  }
  [[nodiscard]] std::int64_t group() const { return problem_.heads / problem_.kv_heads; }

  const GpuContext& gpu_;
  const AttentionArgs& args_;
  AttentionRoute route_;
  AttentionProblem problem_;
  std::int64_t length_;  ///< Of a row, or of the longest segment.
  Range tokens_;
  Tensor bounds_, query_, key_, value_, out_;
  Tensor log_sum_exp_;  ///< [heads, tokens] with segments, and otherwise [rows, heads, sequence].
};

std::int64_t parts_of(const AttentionArgs& args) {
  return args.segments.count == 0 ? 1 : ceil_div(args.query.rows, args.segments.rows_per_part * args.sequence_length);
}

}  // namespace

bool has_aligned_rows(const Matrix& matrix) {
  constexpr std::int64_t access_bytes = 16;
  return reinterpret_cast<std::uintptr_t>(matrix.data) % access_bytes == 0 &&
         matrix.stride * size_of(matrix.dtype) % access_bytes == 0;
}

AttentionRoute route_of(const AttentionArgs& args, const GpuTarget& target) {
  const bool aligned = std::ranges::all_of(std::array{args.out, args.query, args.key, args.value}, has_aligned_rows);
  return aligned ? choose_route(problem_of(args), target) : AttentionRoute::blockwise;
}

void gpu_attention(const GpuContext& gpu, const AttentionArgs& args) {
  const AttentionRoute route = route_of(args, gpu.target);
  if (route == AttentionRoute::blockwise) return cuda::run(gpu.queue, args);
  for (std::int64_t part = 0; part < parts_of(args); ++part) LibraryCall(gpu, args, route, part).forward();
}

void gpu_attention_backward(const GpuContext& gpu, const AttentionBackwardArgs& args) {
  const AttentionRoute route = route_of(args.forward, gpu.target);
  if (route == AttentionRoute::blockwise || !has_aligned_rows(args.out_gradient)) {
    return cuda::run(gpu.queue, args);
  }
  for (std::int64_t part = 0; part < parts_of(args.forward); ++part) {
    LibraryCall(gpu, args.forward, route, part).backward(args);
  }
}

}  // namespace zt
