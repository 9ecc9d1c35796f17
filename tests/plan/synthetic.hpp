#pragma once

// Model profiles and configs for tests of the planner, made without a graph.

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "config/config.hpp"
#include "graph/profile.hpp"

namespace zt::synthetic {

/// A decoder. The default sizes divide by few numbers of ranks.
struct Shape {
  int blocks = 4;
  std::int64_t hidden = 22;
  std::int64_t intermediate = 53;
  std::int64_t vocabulary = 101;
  std::int64_t tokens = 16;  ///< In a micro-batch.
  DType dtype = DType::f32;
  bool tied = false;
  bool split_backward = false;
  int frozen_prefix = 0;   ///< This many units are frozen, from the embedding on.
  bool free_ends = false;  ///< The embedding and the head take no time, so that stages cost the same.
};

inline ParamId add_parameter(ModelProfile& model, const std::string& name, std::vector<std::int64_t> shape,
                             bool trainable) {
  std::int64_t elements = 1;
  for (const std::int64_t size : shape) elements *= size;
  NamedTensor part{.name = name, .shape = shape, .elements = {0, elements}};
  return model.parameters.add({.parts = {std::move(part)}, .shape = std::move(shape), .trainable = trainable});
}

inline void add_units(ModelProfile& model, const Shape& shape) {
  const auto trains = [&](int unit) { return unit >= shape.frozen_prefix; };
  const std::int64_t h = shape.hidden;
  const ParamId table = add_parameter(model, "embed", {shape.vocabulary, h}, trains(0));
  model.units.add({.name = "embedding", .parameters = {table}});
  for (int block = 0; block < shape.blocks; ++block) {
    const auto add = [&](const char* name, std::vector<std::int64_t> sizes) {
      return add_parameter(model, fmt::format("layers.{}.{}", block, name), std::move(sizes), trains(block + 1));
    };
    model.units.add(
        {.name = fmt::format("block {}", block),
         .parameters = {add("norm1", {h}), add("qkv", {2 * h, h}), add("o", {h, h}), add("norm2", {h}),
                        add("gate_up", {2 * shape.intermediate, h}), add("down", {h, shape.intermediate})}});
  }
  const ParamId norm = add_parameter(model, "norm", {h}, true);
  const ParamId head =
      shape.tied ? table : add_parameter(model, "head", {shape.vocabulary, h}, trains(shape.blocks + 1));
  model.units.add({.name = "head", .parameters = {norm, head}});
}

/// What the phases of one unit are made from.
struct UnitFacts {
  bool first = false;
  bool last = false;
  bool passes_gradient = false;  ///< An earlier unit trains.
  std::vector<ParamId> trainable;
  double flops = 0;  ///< Of a forward pass.
};

inline void add_forward_phases(UnitProfile& unit, const UnitFacts& facts, const Shape& shape) {
  const std::int64_t boundary = shape.tokens * shape.hidden * size_of(shape.dtype);
  PhaseProfile& evaluate = unit.phases[Phase::evaluate];
  evaluate = {.runs = true, .weights = unit.parameters, .flops = facts.flops};
  evaluate.reads[Region::input] = !facts.first;
  evaluate.written_bytes[Region::output] = facts.last ? 0 : boundary;
  evaluate.written_bytes[Region::scratch] = facts.first ? 0 : 2 * boundary;
  if (!facts.last) unit.phases[Phase::forward] = evaluate;
}

inline void add_backward_phases(UnitProfile& unit, const UnitFacts& facts, const Shape& shape) {
  const std::int64_t boundary = shape.tokens * shape.hidden * size_of(shape.dtype);
  const bool block = !facts.first && !facts.last;
  PhaseProfile& forward = unit.phases[Phase::forward];
  PhaseProfile& backward = unit.phases[Phase::backward];
  backward = {.runs = true, .gradients = facts.trainable, .flops = facts.flops * (facts.last ? 3 : 2)};
  if (!facts.first) backward.weights = unit.parameters;
  backward.reads[Region::input] = !facts.first;
  backward.reads[Region::output_gradient] = !facts.last;
  backward.written_bytes[Region::input_gradient] = facts.passes_gradient ? boundary : 0;
  backward.written_bytes[Region::scratch] = facts.first ? 0 : 4 * boundary;
  backward.reads[Region::saved] = block;
  if (block) forward.written_bytes[Region::saved] = (shape.split_backward ? 6 : 10) * boundary;
  if (!shape.split_backward || facts.last || facts.trainable.empty()) return;

  PhaseProfile& weights = unit.phases[Phase::backward_weights];
  weights = {.runs = true, .gradients = std::exchange(backward.gradients, {}), .flops = facts.flops};
  backward.flops = facts.flops;
  if (block) forward.written_bytes[Region::kept] = 4 * boundary;
  backward.written_bytes[Region::deferred] = block ? 5 * boundary : 0;
  weights.reads[Region::kept] = block;
  weights.reads[Region::deferred] = block;
  weights.reads[Region::output_gradient] = true;
}

inline ModelProfile model(const Shape& shape = {}) {
  ModelProfile made{.dtype = shape.dtype, .constant_bytes = 1024};
  add_units(made, shape);
  bool earlier_trains = false;
  for (UnitProfile& unit : made.units) {
    UnitFacts facts{
        .first = &unit == &made.units.front(), .last = &unit == &made.units.back(), .passes_gradient = earlier_trains};
    for (const ParamId id : unit.parameters) {
      if (made.parameters[id].trainable) facts.trainable.push_back(id);
      facts.flops += static_cast<double>(2 * shape.tokens * made.parameters[id].elements());
    }
    if (facts.first || (facts.last && shape.free_ends)) facts.flops = 0;
    earlier_trains = earlier_trains || !facts.trainable.empty();
    const std::int64_t index = &unit - made.units.data();
    unit.edges = {EdgeId(index - 1), facts.last ? EdgeId() : EdgeId(index)};
    if (!facts.last)
      made.edges.add(
          {UnitId(index), UnitId(index + 1), shape.tokens * shape.hidden * size_of(shape.dtype), earlier_trains});
    add_forward_phases(unit, facts, shape);
    if (earlier_trains) add_backward_phases(unit, facts, shape);
    for (PhaseProfile& phase : unit.phases) phase.spans = {{{Arithmetic::product, phase.flops}}};
  }
  return made;
}

/// A config, as if loaded, for micro-batches of one row.
inline Config config(int zero_stage, int stages, int micro_batches, const Shape& shape = {}) {
  Config made;
  made.file = "run.toml";
  made.zero.stage = zero_stage;
  made.pipeline.stages = stages;
  made.pipeline.schedule = shape.split_backward ? Schedule::zero_bubble : Schedule::one_f_one_b;
  made.batch = {.micro_size = 1, .accumulation_steps = micro_batches};
  made.data.sequence_length = shape.tokens;
  made.precision.dtype = shape.dtype;
  return made;
}

}  // namespace zt::synthetic
