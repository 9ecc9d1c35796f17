#include "engine/segments.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "graph/gpu_attention.hpp"
#include "support/random.hpp"

namespace zt {
namespace {

using Numbers = std::vector<std::int32_t>;

Numbers positions_of(const Numbers& lengths) {
  Numbers positions;
  for (const std::int32_t length : lengths) {
    for (std::int32_t at = 0; at < length; ++at) positions.push_back(at);
  }
  return positions;
}

TEST_CASE("attention gets the segments that a micro-batch holds, and under graphs a few rounded sizes") {
  const Numbers positions = positions_of({300, 212, 200, 200, 112});
  Numbers bounds;
  const Segments exact = find_segments(positions, {512, 16}, bounds);
  CHECK((exact.rows_per_part == 2 && exact.count == 5 && exact.longest == 300));
  CHECK(bounds == Numbers{0, 300, 512, 712, 912, 1024});
  bounds.clear();
  const Segments coarse = find_segments(positions, {512, 16, true}, bounds);
  CHECK((coarse.count == 8 && coarse.longest == 512));
  CHECK(bounds == Numbers{0, 300, 512, 712, 912, 1024, 1024, 1024, 1024});
}

TEST_CASE("more segments than were planned for come in parts of whole rows") {
  Numbers bounds;
  const Segments found = find_segments(positions_of({2, 2, 4, 1, 1, 2}), {4, 3}, bounds);
  CHECK((found.rows_per_part == 2 && found.count == 3));
  CHECK(bounds == Numbers{0, 2, 4, 8, 0, 1, 2, 4});
}

TEST_CASE("no rows that the data allows exceed the planned segments, a grid, or the room for their bounds") {
  const std::int64_t rows = GENERATE(1, 3, 5, 16, 257);
  const int examples = GENERATE(2, 9, 256);
  constexpr std::int32_t length = 512;
  const std::int64_t most = most_segments_per_call(rows, length, examples);
  CHECK(most <= 65535);
  for (const bool all_full : {false, true}) {
    Numbers lengths;
    for (std::int64_t row = 0; row < rows; ++row) {
      const auto count = static_cast<std::int32_t>(all_full ? examples : mix(0, row) % (examples + 1));
      lengths.insert(lengths.end(), count, 1);
      lengths.push_back(length - count);
    }
    Numbers bounds;
    CHECK(find_segments(positions_of(lengths), {length, most, true}, bounds).count <= most);
    CHECK(std::ssize(bounds) <= most_segment_bounds(rows, examples));
  }
}

}  // namespace
}  // namespace zt
