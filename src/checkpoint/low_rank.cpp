#include "checkpoint/low_rank.hpp"

#include <algorithm>

namespace zt {

std::vector<float> read_matrix(const TensorSource& source, const std::string& name, std::int64_t index,
                               bool transpose) {
  const Shape shape = source.shape_of(name);
  const std::int64_t rows = shape[shape.size() - 2];
  const std::int64_t columns = shape.back();
  std::vector<float> values(rows * columns);
  source.read(name, weights_kind, Range{0, rows * columns}.shifted(index * rows * columns),
              {values.data(), DType::f32, rows * columns});
  if (!transpose) return values;
  std::vector<float> transposed(values.size());
  for (std::int64_t i = 0; i < rows * columns; ++i) transposed[(i % columns * rows) + (i / columns)] = values[i];
  return transposed;
}

Factors::Factors(const std::string& weight, const Shape& shape, std::int64_t rank, bool transposed,
                 bool experts_transposed) {
  const bool of_experts = !weight.ends_with(".weight");
  const std::string module = of_experts ? weight : weight.substr(0, weight.rfind('.'));
  down = module + std::string(down_suffix);
  up = module + std::string(up_suffix);
  is_transposed = of_experts ? experts_transposed : transposed && module != "lm_head";
  if (shape.size() != (of_experts ? 3U : 2U)) return;
  const std::int64_t in = shape[shape.size() - (is_transposed ? 2 : 1)];
  const std::int64_t out = shape[shape.size() - (is_transposed ? 1 : 2)];
  down_shape = of_experts ? Shape{shape[0], rank, in} : Shape{rank, in};
  up_shape = of_experts ? Shape{shape[0], rank, out} : Shape{out, rank};
}

bool Factors::any_in(const TensorSource& source) const {
  return source.holds(down, weights_kind) || source.holds(up, weights_kind);
}

bool Factors::fit(const TensorSource& source) const {
  return !down_shape.empty() && source.shape_of(down) == down_shape && source.shape_of(up) == up_shape;
}

LowRank Factors::read(const TensorSource& source, std::int64_t expert, const LoraConfig& lora) const {
  const bool of_experts = down_shape.size() == 3;
  LowRank update{read_matrix(source, is_transposed ? down : up, expert, is_transposed || of_experts),
                 read_matrix(source, is_transposed ? up : down, expert, is_transposed && !of_experts), lora.rank};
  update.columns = std::ssize(update.right) / lora.rank;
  update.scale = static_cast<float>(lora.alpha / lora.rank);
  return update;
}

void LowRank::add_to(std::int64_t first_row, std::span<float> values) const {
  std::vector<float> product(columns);
  float* sums = product.data();
  for (std::int64_t row = 0; row < std::ssize(values) / columns; ++row) {
    std::ranges::fill(product, 0.0F);
    for (std::int64_t k = 0; k < rank; ++k) {
      const float factor = left[((first_row + row) * rank) + k];
      const float* terms = &right[k * columns];
#pragma omp simd
      for (std::int64_t column = 0; column < columns; ++column) sums[column] += factor * terms[column];
    }
    for (std::int64_t column = 0; column < columns; ++column) values[(row * columns) + column] += scale * sums[column];
  }
}

}  // namespace zt
