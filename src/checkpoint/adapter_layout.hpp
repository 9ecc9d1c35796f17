#pragma once

// PEFT's LoRA adapters, as output: which of a checkpoint's tensors go in, under which names, and the config.

#include <string>
#include <vector>

#include "checkpoint/checkpoint.hpp"

namespace zt {

struct AdapterTensor {
  const SavedTensor* saved = nullptr;
  std::string name;
  Shape shape;
  bool is_second_factor = false;  ///< Of experts, whose elements PEFT has in another order.
};

struct AdapterLayout {
  std::vector<AdapterTensor> tensors;
  std::string config;
  bool has_experts = false;
};

/// Up to version 0.18, PEFT took every expert's matrix for [in, out]. Where they are not, `for_old_peft` makes up for
/// it.
AdapterLayout lay_out_adapter(const Checkpoint& checkpoint, const LoraConfig& lora, bool transposed, bool for_old_peft);

/// A factor of all experts, [experts, rank, width], as PEFT's second one: [width, rank x experts].
std::vector<float> as_second_factor(const Checkpoint& checkpoint, const SavedTensor& factor);

}  // namespace zt
