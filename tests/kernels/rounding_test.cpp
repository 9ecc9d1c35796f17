#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <vector>

#include "kernels/cpu/cpu_kernels.hpp"
#include "support/window.hpp"

namespace zt {
namespace {

/// The bf16 momentum after one step from zero, for some places of a window of a tensor whose gradient is `value`.
std::vector<std::uint16_t> moments_of(std::string_view instruction_set, float value, const Window& window,
                                      Range places) {
  std::vector<float> gradient(places.size(), value);
  std::vector<float> master(places.size());
  std::vector<std::uint16_t> moments(places.size());
  RandomRounding rounding{11, places.begin, window.period, window.count_before(window.period)};
  std::ranges::copy(window.runs, rounding.runs.begin());
  make_cpu_kernels({.instruction_set = instruction_set})
      ->run(SgdArgs{{.master = {master.data(), DType::f32, places.size()},
                     .gradient = {gradient.data(), DType::f32, places.size()},
                     .first_moment = {moments.data(), DType::bf16, places.size()},
                     .rounding = rounding}});
  return moments;
}

TEST_CASE("moments in bf16 keep their mean, and each rounds by its place in the whole tensor") {
  constexpr float value = 1 + (0.3F / 128);
  constexpr std::int64_t count = 60'000;
  for (const std::string_view set : cpu_instruction_sets()) {
    CAPTURE(set);
    const std::vector<std::uint16_t> whole = moments_of(set, value, {}, {0, count});
    double sum = 0;
    for (std::int64_t i = 0; i < count; ++i) {
      sum += from_bf16(whole[i]);
      if (i % 97 == 0) REQUIRE(from_bf16(whole[i]) == rounded_at_random(value, RandomRounding{11}.bits_at(i)));
    }
    CHECK(std::abs((sum / count) - value) < 0.01 / 128);

    const Window window{100, {{3, 10}, {40, 77}}};
    const std::vector<std::uint16_t> part = moments_of(set, value, window, {13, 900});
    for (std::int64_t place = 13; place < 900; ++place) REQUIRE(part[place - 13] == whole[window.index_at(place)]);
  }
}

}  // namespace
}  // namespace zt
