#include "checkpoint/low_rank.hpp"

#include <algorithm>

namespace zt {
namespace {

/// One of a tensor's matrices, which are its last two dimensions.
std::vector<float> read_matrix(const Checkpoint& checkpoint, const SavedTensor& tensor, std::int64_t index,
                               bool transpose) {
  const std::int64_t rows = tensor.shape[tensor.shape.size() - 2];
  const std::int64_t columns = tensor.shape.back();
  std::vector<float> values(rows * columns);
  checkpoint.read(tensor.name, weights_kind, Range{0, rows * columns}.shifted(index * rows * columns),
                  {values.data(), DType::f32, rows * columns});
  if (!transpose) return values;
  std::vector<float> transposed(values.size());
  for (std::int64_t i = 0; i < rows * columns; ++i) transposed[(i % columns * rows) + (i / columns)] = values[i];
  return transposed;
}

}  // namespace

std::optional<LowRank> low_rank_update(const Checkpoint& checkpoint, const SavedTensor& weight, std::int64_t expert,
                                       const ExportOptions& options) {
  constexpr std::string_view ending = ".weight";
  const std::optional<LoraConfig>& lora = checkpoint.run().lora;
  const std::vector<std::int64_t>& shape = weight.shape;
  const bool of_experts = !weight.name.ends_with(ending);
  const std::string module = weight.name.substr(0, weight.name.size() - (of_experts ? 0 : ending.size()));
  const SavedTensor* down = checkpoint.find(module + std::string(down_suffix));
  const SavedTensor* up = checkpoint.find(module + std::string(up_suffix));
  if (!lora || (down == nullptr && up == nullptr)) return std::nullopt;
  const bool transposed = of_experts ? options.experts_transposed : options.transposed && module != "lm_head";
  const std::int64_t rank = lora->rank;
  const auto fit = [&] {
    const std::int64_t in = shape[shape.size() - (transposed ? 2 : 1)];
    const std::int64_t out = shape[shape.size() - (transposed ? 1 : 2)];
    if (of_experts)
      return down->shape == std::vector{shape[0], rank, in} && up->shape == std::vector{shape[0], rank, out};
    return down->shape == std::vector{rank, in} && up->shape == std::vector{out, rank};
  };
  if (down == nullptr || up == nullptr || shape.size() != (of_experts ? 3U : 2U) || !fit()) {
    throw InputError("{}: the LoRA factors of {} do not fit it; use another checkpoint", checkpoint.folder().string(),
                     weight.name);
  }
  return LowRank{read_matrix(checkpoint, transposed ? *down : *up, expert, transposed || of_experts),
                 read_matrix(checkpoint, transposed ? *up : *down, expert, transposed && !of_experts), rank,
                 shape.back(), static_cast<float>(lora->alpha / lora->rank)};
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

std::vector<float> as_second_factor(const Checkpoint& checkpoint, const SavedTensor& factor) {
  const std::int64_t experts = factor.shape.front();
  std::vector<float> all(experts * factor.shape[1] * factor.shape[2]);
  for (std::int64_t expert = 0; expert < experts; ++expert) {
    const std::vector<float> own = read_matrix(checkpoint, factor, expert, true);
    for (std::int64_t i = 0; i < std::ssize(own); ++i) all[(i * experts) + expert] = own[i];
  }
  return all;
}

}  // namespace zt
