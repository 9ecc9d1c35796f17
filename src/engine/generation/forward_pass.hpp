#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "checkpoint/tensor_source.hpp"
#include "engine/device.hpp"
#include "graph/model.hpp"

namespace zt {

/// A whole model on one device, run by the evaluation program. It keeps no keys and values between calls.
class ForwardPass {
 public:
  /// Keeps references to `weights` and `device`.
  ForwardPass(Model model, const TensorSource& weights, DType dtype, Device& device);
  ~ForwardPass();

  /// The logits of the token that follows `tokens`.
  std::vector<float> next_logits(std::span<const std::int32_t> tokens);

 private:
  struct Evaluation;

  Model model_;
  const TensorSource& weights_;
  DType dtype_;
  Device& device_;
  std::shared_ptr<std::byte> logits_;
  std::unique_ptr<Evaluation> evaluation_;  ///< For rows up to some length; a longer text gets a new one.
};

}  // namespace zt
