#include "graph/rotation.hpp"

#include <cmath>

namespace zt {

std::vector<float> Rotation::table(std::int64_t positions) const {
  std::vector<float> values;
  values.reserve(table_bytes(positions) / sizeof(float));
  const auto add_rows = [&](std::int64_t count, const std::vector<float>& speeds) {
    for (std::int64_t position = 0; position < count; ++position) {
      const std::int64_t contexts = growth == 0 ? 0 : position / context;
      const float factor = scale * (1 + (growth * std::log1p(static_cast<float>(contexts))));
      // Transformers rounds the angle to fp32, which shows at long positions.
      for (const float speed : speeds) values.push_back(std::cos(static_cast<float>(position) * speed) * factor);
      for (const float speed : speeds) values.push_back(std::sin(static_cast<float>(position) * speed) * factor);
    }
  };
  add_rows(positions, short_frequencies.empty() || positions > context ? frequencies : short_frequencies);
  add_rows(short_rows(positions), short_frequencies);
  return values;
}

}  // namespace zt
