#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "support/numbers.hpp"

namespace zt {

using ParamId = Id<struct ParamTag>;

/// How a tensor starts when no file holds it.
struct Initializer {
  enum class Kind : std::uint8_t { constant, normal, uniform, log_of_uniform };
  Kind kind = Kind::constant;
  float value =
      0;         ///< The constant, the standard deviation, or the bound: either side of 0, or for a logarithm above it.
  Range zeroed;  ///< Elements that start at zero all the same: an embedding's padding row.
};

/// A tensor as files hold it, under its Hugging Face name.
struct NamedTensor {
  std::string name;
  std::vector<std::int64_t> shape;
  Initializer initializer;
  bool adapter = false;  ///< A LoRA factor, MODULE.lora_A.weight or MODULE.lora_B.weight; not in the base model.
  Range elements;        ///< Its place in its parameter.
};

/// One contiguous tensor as the engine sees it: a named tensor, or several that fusion has stacked.
struct Parameter {
  std::vector<NamedTensor> parts;
  std::vector<std::int64_t> shape;
  bool trainable = true;
  bool is_buffer = false;  ///< Always frozen, and not counted as a parameter.

  [[nodiscard]] std::int64_t elements() const { return parts.back().elements.end; }
  [[nodiscard]] bool decays() const { return shape.size() >= 2; }
};

using Parameters = Table<ParamId, Parameter>;

}  // namespace zt
