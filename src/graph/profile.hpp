#pragma once

// All that the planner knows of a unit: the memory and the weights that each of its phases touches.

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "graph/parameter.hpp"
#include "support/dtype.hpp"

namespace zt {

using UnitId = Id<struct UnitTag>;
using EdgeId = Id<struct EdgeTag>;

/// The ways to run a unit on one micro-batch.
///
/// The last unit, the head, has no training `forward` and no `backward_weights`: its `backward` yields the loss
/// and both gradients together. A unit that neither trains nor follows one that does has no backward phase.
enum class Phase : std::uint8_t {
  evaluate,          ///< Forward without dropout, saving nothing. The head adds to the loss.
  forward,           ///< Forward for training.
  backward,          ///< The input's gradient and, unless the backward pass is split, the weights' gradients.
  backward_weights,  ///< In a split backward pass, the weights' gradients but for the experts'. It reads no weight.
};
inline constexpr std::size_t phase_count = 4;

/// The pieces of memory that a unit uses for one micro-batch. A region that a phase writes is written afresh, and
/// is unchanged by the phases that read it.
// NOLINTNEXTLINE(performance-enum-size): edges take the numbers after the named ones
enum class Region : std::uint16_t {
  saved,     ///< From forward to backward.
  kept,      ///< From forward to backward_weights; backward may read it too.
  deferred,  ///< From backward to backward_weights.
  scratch,   ///< Within one phase.
  // Each of the unit's ports has two: its edge's value, and that value's gradient. These are of the first two ports,
  // by which the hidden state comes and goes.
  input,
  input_gradient,
  output,
  output_gradient,
};

constexpr bool is_port(Region region) { return region >= Region::input; }
constexpr Region region_of_port(std::size_t port, bool gradient) {
  return static_cast<Region>(static_cast<std::size_t>(Region::input) + (2 * port) + (gradient ? 1 : 0));
}
constexpr std::size_t port_of(Region region) {
  return (static_cast<std::size_t>(region) - static_cast<std::size_t>(Region::input)) / 2;
}
constexpr bool holds_gradient(Region region) { return region == region_of_port(port_of(region), true); }

/// An entry for each region, which is T() until it is set.
template <class T>
struct PerRegion : std::vector<T> {
  T& operator[](Region region) {
    const auto index = static_cast<std::size_t>(region);
    if (index >= this->size()) this->resize(index + 1);
    return this->at(index);
  }
  T operator[](Region region) const {
    const auto index = static_cast<std::size_t>(region);
    return index < this->size() ? this->at(index) : T();
  }
};

/// An array with an entry for each value of an enum.
template <class Enum, class T, std::size_t Count>
struct PerValue : std::array<T, Count> {
  T& operator[](Enum key) { return this->at(static_cast<std::size_t>(key)); }
  const T& operator[](Enum key) const { return this->at(static_cast<std::size_t>(key)); }
};
template <class T>
using PerPhase = PerValue<Phase, T, phase_count>;

struct RegionSlice {
  Region region = Region::scratch;
  Range bytes;

  bool operator==(const RegionSlice&) const = default;
};

/// A transfer within a phase, among ranks that work on the same rows. All parts are equal.
struct Redistribution {
  enum class Kind : std::uint8_t { all_gather, reduce_scatter, all_to_all };
  Kind kind = Kind::all_gather;
  Axes axes;
  DType dtype = DType::f32;
  RegionSlice from, into;

  bool operator==(const Redistribution&) const = default;
};

/// Which of a device's speeds a kernel computes at.
enum class Arithmetic : std::uint8_t {
  slight,  ///< It only waits for memory.
  product,
  fp8_product,
  experts,
  attention,
  fp32_attention,  ///< Whatever the dtype, it has no use of tensor cores.
};

/// What decides how long a node takes. A product's shape shows in its bytes for each operation.
struct Work {
  Arithmetic arithmetic = Arithmetic::slight;
  double flops = 0;
  double bytes = 0;  ///< Read and written.
  int kernels = 1;
};

struct PhaseProfile {
  bool runs = false;
  PerRegion<std::uint8_t> reads;
  PerRegion<std::int64_t> written_bytes;  ///< 0 for a region that this phase does not write.
  std::vector<ParamId> weights;           ///< The parameters that it reads.
  std::vector<ParamId> gradients;         ///< The parameters to whose gradient it contributes.
  double flops = 0;
  /// Memory that LibTorch allocates, outside the arena, and has freed when the phase ends. An estimate.
  std::int64_t library_bytes = 0;
  std::vector<Redistribution> redistributions;  ///< In order. They cut the phase into spans.
  std::vector<std::vector<Work>> spans{1};      ///< The work in each.

  /// Those that it reads or writes.
  [[nodiscard]] std::vector<Region> regions() const {
    std::vector<Region> touched;
    for (std::size_t index = 0; index < std::max(reads.size(), written_bytes.size()); ++index) {
      const auto region = static_cast<Region>(index);
      if (reads[region] != 0 || written_bytes[region] > 0) touched.push_back(region);
    }
    return touched;
  }
};

/// A value, [tokens, columns], that one unit passes to one later unit.
struct Edge {
  UnitId producer;
  UnitId consumer;
  std::int64_t bytes = 0;
  bool has_gradient = false;  ///< It depends on a trainable weight, so its gradient goes the other way.
};

struct UnitProfile {
  std::string name;                 ///< "embedding", "block 3", "head".
  std::vector<ParamId> parameters;  ///< All that it uses. One that two units use is tied.
  std::vector<EdgeId> edges;        ///< By port. The embedding has none at its first, and the head none at its second.
  PerPhase<PhaseProfile> phases{};
  /// Memory that autograd holds from forward to backward, outside the arena. An estimate; 0 when compiled.
  std::int64_t autograd_bytes = 0;
};

/// A model as the planner sees it: the embedding, the blocks, and the head.
struct ModelProfile {
  Parameters parameters;
  Table<UnitId, UnitProfile> units;
  Table<EdgeId, Edge> edges;
  DType dtype = DType::f32;         ///< Of weights and activations.
  std::int64_t constant_bytes = 0;  ///< Tables that every rank keeps, such as rotary's.
};

}  // namespace zt
