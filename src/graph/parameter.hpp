#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "support/axes.hpp"
#include "support/numbers.hpp"
#include "support/window.hpp"

namespace zt {

using ParamId = Id<struct ParamTag>;

/// How a tensor starts when no file holds it.
struct Initializer {
  enum class Kind : std::uint8_t { constant, normal, uniform, log_of_uniform };
  Kind kind = Kind::constant;
  /// The constant, the standard deviation, or the bound: either side of 0, or for a logarithm above it.
  float value = 0;
  Range zeroed;  ///< Elements that start at zero all the same: an embedding's padding row.
};

/// How ranks share out a tensor. One dimension is a row of sections, and each rank has an equal share of each. If there
/// is only one section, it need not divide: the last ranks' shares end in zeros.
struct Cut {
  std::size_t dimension = 0;
  std::vector<std::int64_t> sections;
  int shares = 1;

  bool operator==(const Cut&) const = default;
};

/// A tensor as files hold it, under its Hugging Face name.
struct NamedTensor {
  std::string name;
  std::vector<std::int64_t> shape;
  Initializer initializer;
  bool adapter = false;  ///< A LoRA factor, MODULE.lora_A.weight or MODULE.lora_B.weight; not in the base model.
  Range elements;        ///< The place of a rank's window of it in its parameter.
  Cut cut;
  int slabs = 1;  ///< So many ranks share out the first dimension, and so each has one stretch of the window.
  /// If it belongs to a block's linear layer or experts: how many matrices, one after another, published files see in
  /// it.
  std::int64_t matrices = 0;
  bool with_adapter = false;  ///< Under LoRA it is not as the base model has it, so the adapter holds it whole.

  [[nodiscard]] std::int64_t whole_elements() const;
  [[nodiscard]] Window window(int share) const;
};

/// One contiguous tensor as a rank sees it: its window of a named tensor, or several that fusion has stacked.
struct Parameter {
  std::vector<NamedTensor> parts;
  std::vector<std::int64_t> shape;
  bool trainable = true;
  bool is_buffer = false;  ///< Always frozen, and not counted as a parameter.
  Axes cut_by;             ///< Ranks along these hold different windows.
  bool is_fp32 = false;    ///< A buffer that 16 bits would spoil.
  int nf4_block = 0;       ///< If it is kept in NF4: how many values a block has.
  int slots = 1;           ///< How many of the model's elements one of its own values, or one such block, takes.

  [[nodiscard]] std::int64_t values() const { return parts.back().elements.end; }
  /// The room that it takes, in elements of the model's dtype.
  [[nodiscard]] std::int64_t elements() const { return slots_for(values()); }
  [[nodiscard]] std::int64_t slots_for(std::int64_t count) const {
    return count / (nf4_block > 0 ? nf4_block : 1) * slots;
  }
  [[nodiscard]] std::int64_t values_in(std::int64_t room) const {
    return room / slots * (nf4_block > 0 ? nf4_block : 1);
  }
  [[nodiscard]] bool decays() const { return shape.size() >= 2; }
};

using Parameters = Table<ParamId, Parameter>;

}  // namespace zt
