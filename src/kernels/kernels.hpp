#pragma once

// The fused kernels, as one interface that each device implements.
//
// Memory is f32, bf16 or f16, and arithmetic is fp32. Activations and weights in one call share a dtype; a
// parameter's gradient may have that dtype or f32. No size need be a multiple of anything, and no pointer aligned
// beyond its element. An output may be the very same matrix as an input of its shape, except in matmul and
// attention. On a CPU, results do not depend on timing, and a call allocates nothing once it has seen its sizes.

#include <cstddef>
#include <cstdint>

#include "support/dtype.hpp"

namespace zt {

/// A row-major view of device memory; a vector has one row. Without data, it is an operand left out.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::f32;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t stride = 0;  ///< Elements from one row to the next.

  ZT_PORTABLE explicit operator bool() const { return data != nullptr; }
  [[nodiscard]] Matrix block(Range row_range, Range column_range) const {
    const std::int64_t first = (row_range.begin * stride) + column_range.begin;
    return {static_cast<std::byte*>(data) + (first * size_of(dtype)), dtype, row_range.size(), column_range.size(),
            stride};
  }
};

inline Matrix as_row(Elements elements) { return {elements.data, elements.dtype, 1, elements.count, elements.count}; }

/// out = alpha * op(a) x op(b) + bias, added to what `out` holds if `accumulate`. `out` may be f32 beside 16-bit
/// operands.
struct MatmulArgs {
  Matrix out, a, b;
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;
  float alpha = 1;
  Matrix bias;  ///< Optional, [1, out.columns].
};

/// out = a_scale * a + b_scale * b, with b optional. All three dtypes may differ, so it also copies and converts.
struct CombineArgs {
  Matrix out, a, b;
  float a_scale = 1;
  float b_scale = 1;
};

/// out[0, c] = the sum of column c of `in`: a bias's gradient.
struct ColumnSumArgs {
  Matrix out, in;
  bool accumulate = false;
};

/// Forward, rows[t] = table[indices[t]], added if `accumulate`. Backward, table[indices[t]] += rows[t] for each t
/// whose index is not `padding_index`, after zeroing the table unless `accumulate`.
struct EmbeddingArgs {
  Matrix rows, table;
  const std::int32_t* indices = nullptr;
  bool accumulate = false;
  std::int32_t padding_index = -1;
};

enum class NormKind : std::uint8_t { rms, layer };

/// out = norm(in + residual) * weight + bias. A row is normalised in runs of weight.columns, so per head if it is
/// wider.
struct NormArgs {
  NormKind kind = NormKind::rms;
  float eps = 0;
  Matrix out, in, weight;
  Matrix bias;      ///< Optional.
  Matrix residual;  ///< Optional, with `sum`.
  Matrix sum;       ///< Receives in + residual, whose rounded value is what is normalised.
};

/// The statistics are computed again from `in`, which is the forward's `sum` where it had one.
struct NormBackwardArgs {
  NormKind kind = NormKind::rms;
  float eps = 0;
  Matrix out_gradient, in, weight;
  Matrix in_gradient;        ///< Optional.
  Matrix residual_gradient;  ///< Optional; added to in_gradient.
  Matrix weight_gradient;    ///< Optional.
  Matrix bias_gradient;      ///< Optional.
  bool accumulate = false;   ///< Of weight_gradient and bias_gradient.
};

/// Rotates each head's pairs (i, i + head_dim / 2). With `inverse` it is its own backward.
struct RotaryArgs {
  Matrix out, in;
  const std::int32_t* positions = nullptr;
  Matrix table;  ///< f32 [positions, head_dim]: the cosines, then the sines.
  bool inverse = false;
};

enum class Activation : std::uint8_t { identity, silu, gelu, gelu_tanh, relu };

/// out = activation(in) * factor. With a factor it is SwiGLU, or under `identity` a plain product.
struct ActivationArgs {
  Activation activation = Activation::silu;
  Matrix out, in;
  Matrix factor;  ///< Optional.
};

struct ActivationBackwardArgs {
  Activation activation = Activation::silu;
  Matrix out_gradient, in, in_gradient;
  Matrix factor, factor_gradient;  ///< Optional, together.
};

/// Says which mask to draw; see support/random.hpp. Kept values are scaled by 1 / (1 - probability).
struct DropoutMask {
  float probability = 0;
  std::uint32_t site = 0;
  const std::uint64_t* row_keys = nullptr;  ///< One for each sequence_length tokens.
};

/// out = dropout(in) + residual. Without a residual it is its own backward.
struct DropoutArgs {
  Matrix out, in;
  Matrix residual;  ///< Optional.
  DropoutMask mask;
  std::int64_t sequence_length = 0;
};

/// The segments that a micro-batch's positions mark, as a GPU's attention wants them: in parts of whole rows, each for
/// one call. Without bounds, a kernel may take each row as one segment.
struct Segments {
  /// [parts, count + 1] token offsets within each part, padded with empty segments.
  const std::int32_t* bounds = nullptr;
  std::int64_t rows_per_part = 0;
  std::int64_t count = 0;
  std::int64_t longest = 0;  ///< None has more tokens.
};

/// Causal attention. Token t sees the tokens t - positions[t] to t, and of those the last `window` if it is not 0.
struct AttentionArgs {
  Matrix out, query;   ///< [tokens, heads * head_dim]
  Matrix key, value;   ///< [tokens, kv_heads * head_dim]
  Matrix log_sum_exp;  ///< f32 [heads, tokens], dense; written by the forward and read by the backward.
  std::int64_t head_dim = 0;
  std::int64_t sequence_length = 0;  ///< No segment crosses a multiple of it.
  std::int64_t window = 0;
  float scale = 1;
  const std::int32_t* positions = nullptr;
  Segments segments;
  DropoutMask mask;
};

struct AttentionBackwardArgs {
  AttentionArgs forward;
  Matrix out_gradient, query_gradient, key_gradient, value_gradient;
};

/// Adds each labelled row's cross-entropy to *loss_sum. A negative label marks a row that does not count.
/// With `gradient_scale`, the logits are replaced by *gradient_scale times the gradient of that sum.
struct CrossEntropyArgs {
  Matrix logits;
  const std::int32_t* labels = nullptr;
  double* loss_sum = nullptr;
  const float* gradient_scale = nullptr;
};

/// One step of torch.optim.AdamW, or of torch.optim.SGD, on gradient * gradient_scale.
struct UpdateArgs {
  Elements master;         ///< f32.
  Elements weights;        ///< Optional: receives the new values in 16 bits.
  Elements gradient;       ///< Any dtype.
  Elements first_moment;   ///< f32. Optional for SGD, where it is the momentum buffer and starts at zero.
  Elements second_moment;  ///< f32. AdamW only.
  float gradient_scale = 1;
  double lr = 0;
  double weight_decay = 0;
  double beta1 = 0;  ///< SGD's momentum.
  double beta2 = 0;
  double eps = 0;
  std::int64_t step = 1;  ///< Counts updates from 1, for the bias correction.
};

/// Every pointer is to the device's memory. On a GPU a call only queues work, and can be captured in a graph.
class Kernels {
 public:
  Kernels() = default;
  Kernels(const Kernels&) = delete;
  Kernels& operator=(const Kernels&) = delete;
  virtual ~Kernels() = default;

  virtual void matmul(const MatmulArgs& args) = 0;
  virtual void combine(const CombineArgs& args) = 0;
  virtual void column_sum(const ColumnSumArgs& args) = 0;
  virtual void embedding(const EmbeddingArgs& args) = 0;
  virtual void embedding_backward(const EmbeddingArgs& args) = 0;
  virtual void norm(const NormArgs& args) = 0;
  virtual void norm_backward(const NormBackwardArgs& args) = 0;
  virtual void rotary(const RotaryArgs& args) = 0;
  virtual void activation(const ActivationArgs& args) = 0;
  virtual void activation_backward(const ActivationBackwardArgs& args) = 0;
  virtual void dropout(const DropoutArgs& args) = 0;
  virtual void attention(const AttentionArgs& args) = 0;
  virtual void attention_backward(const AttentionBackwardArgs& args) = 0;
  virtual void cross_entropy(const CrossEntropyArgs& args) = 0;
  /// Adds the sum of the squares to *total. An infinity or a NaN among the values makes it not finite.
  virtual void add_squares(Elements values, double* total) = 0;
  virtual void adamw(const UpdateArgs& args) = 0;
  virtual void sgd(const UpdateArgs& args) = 0;
  /// Sets every byte to zero.
  virtual void zero(Elements values) = 0;
};

}  // namespace zt
