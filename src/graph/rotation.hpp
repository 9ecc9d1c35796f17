#pragma once

#include <cstdint>
#include <vector>

#include "support/numbers.hpp"

namespace zt {

using RotationId = Id<struct RotationTag>;

/// Rotary position embedding: pair i of a head's first `width` features turns by position * frequencies[i], and is
/// multiplied by `scale`.
struct Rotation {
  std::vector<float> frequencies;
  float scale = 1;
  std::int64_t context = 0;              ///< The length that the model was first trained at, for the next two.
  std::vector<float> short_frequencies;  ///< If there are any, an example within the context takes these.
  float growth = 0;                      ///< The scale grows by this times log(1 + the contexts that lie behind).

  [[nodiscard]] std::int64_t width() const { return 2 * std::ssize(frequencies); }
  /// How many rows at the table's end are for short examples, in rows that can also hold a long one.
  [[nodiscard]] std::int64_t short_rows(std::int64_t positions) const {
    return !short_frequencies.empty() && positions > context ? context : 0;
  }
  [[nodiscard]] std::int64_t table_bytes(std::int64_t positions) const {
    return (positions + short_rows(positions)) * width() * std::int64_t{sizeof(float)};
  }
  /// [positions + short_rows, width]: for each position the cosines, then the sines.
  [[nodiscard]] std::vector<float> table(std::int64_t positions) const;
};

}  // namespace zt
