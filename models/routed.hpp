#pragma once

// What the families with routed experts share.

#include "models/decoder.hpp"

namespace zt {

/// A key of config.json, and Transformers' default.
struct SizeKey {
  const char* name = nullptr;
  std::int64_t usual = 0;
};

struct Routed {
  std::int64_t count = 0;
  Router router;
  ExpertOptions options;
  float balance_weight = 0;  ///< Of one layer.

  [[nodiscard]] Value logits(const Scope& module, Value x) const {
    return linear(module, x, count, {.bias = options.bias, .fp32_result = true});
  }
  /// The experts of `module`, as the logits choose them.
  [[nodiscard]] Value apply(const Scope& module, Value x, Value logits, ValueId choice_bias = {},
                            ValueId expert_scale = {}) const;
};

/// `layers` of the decoder's have experts.
Routed read_routed(Settings& settings, const Decoder& decoder, std::int64_t layers, SizeKey count, SizeKey chosen,
                   SizeKey width);

/// Says that files may have a gate_proj, an up_proj and a down_proj for each expert, or those under other names.
std::optional<Model> with_sliced_experts(std::optional<Model> model, bool usually,
                                         const std::array<std::string, 3>& names = {"gate_proj", "up_proj",
                                                                                    "down_proj"});

}  // namespace zt
