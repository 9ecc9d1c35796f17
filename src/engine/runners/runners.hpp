#pragma once

#include <memory>

#include "engine/device.hpp"
#include "engine/unit_runner.hpp"
#include "graph/compile.hpp"

namespace zt {

/// The eager or the compiled runner, as the model's options say. It keeps references to both arguments, and takes
/// ModelProfile::constant_bytes from the device.
std::unique_ptr<UnitRunner> make_unit_runner(const CompiledModel& model, Device& device);

std::unique_ptr<UnitRunner> make_compiled_runner(const CompiledModel& model, Device& device);
std::unique_ptr<UnitRunner> make_eager_runner(const CompiledModel& model, Device& device);

/// The tables of the model's rotations, in device memory.
struct RotaryTables {
  RotaryTables(const CompiledModel& model, Device& device);

  std::vector<std::shared_ptr<std::byte>> memory;
  Table<RotationId, Matrix> matrices;
};

}  // namespace zt
