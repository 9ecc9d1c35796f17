#pragma once

#include "kernels/operands.hpp"

namespace zt {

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
  static constexpr const char* name = "attention";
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

  [[nodiscard]] auto addresses() const {
    return addresses_of(out, query, key, value, log_sum_exp, positions, segments.bounds, mask.row_keys);
  }
  void check(auto require) const {
    require(is_multiple(key.columns, head_dim) && is_multiple(query.columns, key.columns),
            "query heads come in whole groups");
    require(shaped_like(query, {out}) && shaped(query.rows, key.columns, {key, value}) &&
                shaped(query.columns / head_dim, query.rows, {log_sum_exp}),
            "attention's shapes agree");
    require(sequence_length > 0 && log_sum_exp && log_sum_exp.dtype == DType::f32,
            "attention has a sequence length and room for its sums");
    require(within(positions, query.rows, {0, INT32_MAX}), "no position is negative");
  }
};

struct AttentionBackwardArgs {
  static constexpr const char* name = "attention_backward";
  AttentionArgs forward;
  Matrix out_gradient, query_gradient, key_gradient, value_gradient;

  [[nodiscard]] auto addresses() const {
    return addresses_of(forward.out, forward.query, forward.key, forward.value, forward.log_sum_exp, forward.positions,
                        forward.segments.bounds, forward.mask.row_keys, out_gradient, query_gradient, key_gradient,
                        value_gradient);
  }
  void check(auto require) const {
    forward.check(require);
    require(shaped_like(forward.query, {out_gradient, query_gradient}) &&
                shaped_like(forward.key, {key_gradient, value_gradient}),
            "attention's gradients have their operands' shapes");
  }
};

}  // namespace zt
