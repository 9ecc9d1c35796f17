// The bf16 units' product, on any processor: its packing and blocking as they are, and its one instruction emulated.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <vector>

#include "kernels/cpu/workers.hpp"
#include "kernels/ops/all.hpp"
#include "support/half.hpp"
#include "support/random.hpp"

namespace zt {
namespace emulated_pairs {
void dispatch(Workers& workers, const KernelCall& call);
}

namespace {

/// Small whole numbers, whose products fp32 sums exactly, among NaNs. No row is aligned to a pair.
struct Numbers {
  std::vector<std::uint16_t> bits;
  Matrix matrix;
  bool transposed;

  Numbers(std::uint64_t key, std::int64_t rows, std::int64_t columns, bool transpose) : transposed(transpose) {
    if (transposed) std::swap(rows, columns);
    const std::int64_t stride = (columns + 2) | 1;
    bits.assign(((rows + 1) * stride) + 1, 0xffff);
    matrix = {&bits[1], DType::bf16, rows, columns, stride};
    for (std::int64_t i = 0; i < rows * stride; ++i) {
      if (i % stride < columns) bits[1 + i] = to_bf16(static_cast<float>(mix(key, i) % 15) - 7);
    }
  }
  [[nodiscard]] float at(std::int64_t row, std::int64_t column) const {
    return from_bf16(bits[1 + (transposed ? (column * matrix.stride) + row : (row * matrix.stride) + column)]);
  }
};

TEST_CASE("a product of bf16 pairs is exact in fp32 and rounded once, for odd depths and every transposition") {
  const auto [rows, columns, depth] =
      GENERATE(std::array{1, 1, 1}, std::array{29, 70, 75}, std::array{48, 32, 264}, std::array{13, 35, 1571});
  const bool transpose_a = GENERATE(false, true);
  const bool transpose_b = GENERATE(false, true);
  CAPTURE(rows, columns, depth, transpose_a, transpose_b);
  const Numbers a(1, rows, depth, transpose_a);
  const Numbers b(2, depth, columns, transpose_b);
  const Numbers bias(3, 1, columns, false);
  const Numbers narrow(4, rows, columns, false);
  std::vector<float> wide(static_cast<std::size_t>(rows) * columns, 5);
  Workers workers({});
  emulated_pairs::dispatch(
      workers, MatmulArgs{narrow.matrix, a.matrix, b.matrix, transpose_a, transpose_b, false, 1, bias.matrix});
  emulated_pairs::dispatch(
      workers,
      MatmulArgs{
          {wide.data(), DType::f32, rows, columns, columns}, a.matrix, b.matrix, transpose_a, transpose_b, true, 0.5F});
  int wrong = 0;
  for (int i = 0; i < rows * columns; ++i) {
    const int row = i / columns;
    const int column = i % columns;
    float sum = 0;
    for (int k = 0; k < depth; ++k) sum += a.at(row, k) * b.at(k, column);
    wrong += wide[i] == 5 + (sum / 2) && narrow.at(row, column) == from_bf16(to_bf16(sum + bias.at(0, column))) ? 0 : 1;
  }
  CHECK(wrong == 0);
}

}  // namespace
}  // namespace zt
