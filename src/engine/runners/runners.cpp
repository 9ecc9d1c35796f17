#include "engine/runners/runners.hpp"

namespace zt {

std::unique_ptr<UnitRunner> make_unit_runner(const CompiledModel& model, Device& device) {
  return model.options.eager ? make_eager_runner(model, device) : make_compiled_runner(model, device);
}

RotaryTable::RotaryTable(const CompiledModel& model, Device& device) {
  const std::int64_t positions = model.options.sequence_length;
  const std::vector<float> table = rotary_table(model.rotation, positions);
  if (table.empty()) return;
  memory = device.allocate(model.profile.constant_bytes);
  device.upload(std::as_bytes(std::span(table)), memory.get());
  const std::int64_t head_dim = std::ssize(table) / positions;
  matrix = {memory.get(), DType::f32, positions, head_dim, head_dim};
}

}  // namespace zt
