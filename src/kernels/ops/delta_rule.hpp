#pragma once

#include "kernels/operands.hpp"
#include "support/delta_sizes.hpp"

namespace zt {

/// The gated delta rule, as graph/ops/delta_rule.hpp defines it. Outputs lie apart from inputs.
struct DeltaRuleArgs {
  static constexpr const char* name = "delta_rule";
  Matrix out;  ///< Left out in the backward.
  Matrix query, key, value;
  Matrix log_decay;  ///< f32
  Matrix strength;
  const std::int32_t* positions = nullptr;
  DeltaSizes sizes;
  float* gpu_room = nullptr;  ///< The device fills it in, with room for DeltaSizes::gpu_floats.

  [[nodiscard]] auto addresses() const { return addresses_of(out, query, key, value, log_decay, strength, positions); }
  void check(auto require) const {
    const std::int64_t tokens = sizes.rows * sizes.length;
    require(is_multiple(sizes.value_heads, sizes.key_heads) &&
                shaped(tokens, sizes.key_heads * sizes.key_dim, {query, key}) &&
                shaped(tokens, sizes.value_heads * sizes.value_dim, {value, out}) &&
                shaped(tokens, sizes.value_heads, {log_decay, strength}),
            "the delta rule's shapes agree");
  }
};

struct DeltaRuleBackwardArgs {
  static constexpr const char* name = "delta_rule_backward";
  DeltaRuleArgs forward;
  Matrix out_gradient, query_gradient, key_gradient, value_gradient, log_decay_gradient, strength_gradient;

  [[nodiscard]] auto addresses() const {
    return addresses_of(forward.query, forward.key, forward.value, forward.log_decay, forward.strength,
                        forward.positions, out_gradient, query_gradient, key_gradient, value_gradient,
                        log_decay_gradient, strength_gradient);
  }
  void check(auto require) const {
    forward.check(require);
    require(shaped_like(forward.key, {query_gradient, key_gradient}) &&
                shaped_like(forward.value, {out_gradient, value_gradient}) &&
                shaped_like(forward.strength, {log_decay_gradient, strength_gradient}),
            "each gradient has its operand's shape");
  }
};

}  // namespace zt
