#include "engine/runners/runners.hpp"

namespace zt {

std::unique_ptr<UnitRunner> make_unit_runner(const CompiledModel& model, Device& device) {
  return model.options.eager ? make_eager_runner(model, device) : make_compiled_runner(model, device);
}

RotaryTables::RotaryTables(const CompiledModel& model, Device& device) {
  const std::int64_t positions = model.options.sequence_length;
  for (const Rotation& rotation : model.rotations) {
    const std::vector<float> table = rotation.table(positions);
    void* const data = memory.emplace_back(device.allocate(rotation.table_bytes(positions))).get();
    device.upload(std::as_bytes(std::span(table)), data);
    matrices.add({data, DType::f32, std::ssize(table) / rotation.width(), rotation.width(), rotation.width()});
  }
}

}  // namespace zt
