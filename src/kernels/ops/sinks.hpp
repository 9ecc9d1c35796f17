#pragma once

#include <cmath>

#include "kernels/operands.hpp"

namespace zt {

/// Gives each head's softmax one more score, which has no value. Forward, it corrects attention's `out` and
/// `log_sum_exp` in place, and on those attention's own backward is then right. With `out_gradient` it reads them, and
/// writes each token's share of the sinks' gradient to `terms`.
struct SinksArgs {
  static constexpr const char* name = "sinks";
  Matrix out;          ///< [tokens, heads * head_dim]
  Matrix log_sum_exp;  ///< f32 [heads, tokens]
  Matrix sinks;        ///< [1, heads]
  Matrix out_gradient;
  Matrix terms;  ///< f32 [tokens, heads]

  [[nodiscard]] ZT_PORTABLE float with_sink(float log_sum, std::int64_t head) const {
    const float sink = sinks.at(0, head);
    return fmaxf(log_sum, sink) + log1pf(expf(-fabsf(log_sum - sink)));
  }
  [[nodiscard]] ZT_PORTABLE float share_of_sink(std::int64_t token, std::int64_t head) const {
    return expf(sinks.at(0, head) - log_sum_exp.floats(head)[token]);
  }

  [[nodiscard]] auto addresses() const { return addresses_of(out, log_sum_exp, sinks, out_gradient, terms); }
  void check(auto require) const {
    require(is_multiple(out.columns, sinks.columns) && shaped(sinks.columns, out.rows, {log_sum_exp}) &&
                shaped_like(out, {out_gradient}) && shaped(out.rows, sinks.columns, {terms}) &&
                are_f32({log_sum_exp, terms}),
            "each head has a sink");
  }
};

}  // namespace zt
