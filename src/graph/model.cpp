#include "graph/model.hpp"

#include <algorithm>
#include <cmath>

#include "support/error.hpp"
#include "support/random.hpp"

namespace zt {

void initial_values(const NamedTensor& tensor, std::uint64_t seed, Range elements, std::span<float> into) {
  expect(std::ssize(into) == elements.size(), "there is room for exactly the elements asked for");
  const Initializer& start = tensor.initializer;
  const std::uint64_t key = mix(seed, tensor.name);
  switch (start.kind) {
    case Initializer::Kind::constant:
      std::ranges::fill(into, start.value);
      break;
    case Initializer::Kind::normal:
      fill_normal(key, elements.begin, start.value, into);
      break;
    case Initializer::Kind::uniform:
      fill_uniform(key, elements.begin, start.value, into);
      break;
    case Initializer::Kind::log_of_uniform:
      fill_uniform(key, elements.begin, start.value, into);
      for (float& value : into) value = std::log(std::max(std::abs(value), 1e-6F));
  }
  const Range zeroed = overlap(start.zeroed, elements).shifted(-elements.begin);
  if (!zeroed.empty()) std::ranges::fill(into.subspan(zeroed.begin, zeroed.size()), 0.0F);
}

}  // namespace zt
