#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "graph/file_names.hpp"
#include "graph/graph.hpp"
#include "graph/parameter.hpp"
#include "graph/rotation.hpp"

namespace zt {

struct Unit {
  std::string name;
  Graph graph;
};

/// An architecture at one size. It knows nothing of batches, ranks or devices.
struct Model {
  Parameters parameters;      ///< One for each named tensor. A tied head has none of its own.
  Table<UnitId, Unit> units;  ///< The embedding, the blocks, and the head.
  Table<RotationId, Rotation> rotations;

  std::string type;  ///< "llama"
  std::int64_t vocab_size = 0;
  std::int64_t hidden_size = 0;
  std::int64_t longest_sequence = 0;  ///< 0 unless the model cannot run beyond some length.
  std::int64_t trained_length = 0;    ///< The longest sequence that it has learnt.
  int routed_layers = 0;
  float logit_cap = 0;  ///< As its loss has it.
  std::vector<std::int32_t> eos_ids;
  FileNames files;
  std::string config_json;  ///< A complete config.json for the trained model, with its dtype.
  std::vector<std::string> notices;
};

/// Writes the random start of `elements` of a tensor, counted from the tensor's own first element.
/// A value depends only on the seed, the tensor's name and the element.
void initial_values(const NamedTensor& tensor, std::uint64_t seed, Range elements, std::span<float> into);

}  // namespace zt
