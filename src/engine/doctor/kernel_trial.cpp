#include "engine/doctor/kernel_trial.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "support/error.hpp"
#include "support/random.hpp"

namespace zt {
namespace {

/// Bytes of this are a NaN in every floating dtype.
constexpr std::byte filler{0xff};

/// The error that rounding explains, relative to a value plus its row's or matrix's typical one. In 16 bits it is four
/// roundings; in fp32 it allows for long sums, and is still too little for TF32.
double tolerance_of(DType dtype) {
  if (dtype == DType::bf16) return 0x1p-6;
  return dtype == DType::f16 ? 0x1p-9 : 3e-5;
}

double root_mean_square(std::span<const double> values) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  return std::sqrt(squares / static_cast<double>(values.size()));
}

std::int64_t bytes_of(const Operand& operand) {
  return ((operand.rows * operand.stride) + (2 * operand.margin)) * size_of(operand.dtype);
}

/// One row, in a host copy of the operand's memory.
Elements row_in(std::vector<std::byte>& image, const Operand& operand, std::int64_t row) {
  const Range elements = Range{0, operand.columns}.shifted(operand.margin + (row * operand.stride));
  return Elements{image.data(), operand.dtype, 0}.slice(elements);
}

}  // namespace

Trial::Trial(Device& device, DType dtype, Spacing spacing, KernelResult& result)
    : device_(device), dtype_(dtype), spacing_(spacing), result_(result) {}

Operand Trial::place(std::vector<double> values, std::int64_t rows, std::int64_t columns, DType dtype,
                     Spacing spacing) {
  constexpr std::array<std::int64_t, 3> gaps{0, 8, 3};
  Operand operand{{nullptr, dtype, rows, columns, columns + gaps[static_cast<std::size_t>(spacing)]},
                  std::move(values)};
  operand.margin = spacing == Spacing::ragged ? 65 : 64;
  std::vector<std::byte> image(bytes_of(operand), filler);
  for (std::int64_t row = 0; row < rows; ++row) {
    const Elements stored = row_in(image, operand, row);
    double* exact = &operand.values[row * columns];
    convert_on_host(exact, DType::f64, stored);
    convert_on_host(stored.data, dtype, {exact, DType::f64, columns});
  }
  operand.memory = device_.allocate(std::ssize(image));
  operand.data = operand.memory.get() + (operand.margin * size_of(dtype));
  device_.upload(image, operand.memory.get());
  return operand;
}

Operand Trial::random(std::int64_t rows, std::int64_t columns, DType dtype, float deviation) {
  std::vector<float> values(rows * columns);
  fill_normal(mix(0, draws_++), 0, deviation, values);
  return place({values.begin(), values.end()}, rows, columns, dtype);
}

Operand Trial::output(std::int64_t rows, std::int64_t columns, DType dtype, bool accumulate) {
  if (accumulate) return random(rows, columns, dtype);
  return place(std::vector(rows * columns, std::numeric_limits<double>::quiet_NaN()), rows, columns, dtype);
}

std::vector<std::int32_t> Trial::random_indices(std::int64_t count, std::int64_t limit) {
  std::vector<std::int32_t> indices(count);
  for (std::int32_t& index : indices) index = static_cast<std::int32_t>(mix(1, draws_++) % limit);
  return indices;
}

void* Trial::upload(std::span<const std::byte> bytes) {
  lists_.push_back(device_.allocate(std::ssize(bytes)));
  device_.upload(bytes, lists_.back().get());
  return lists_.back().get();
}

void Trial::compare(std::string_view name, const Operand& operand, std::span<const double> expected, double slack) {
  expect(std::ssize(expected) == operand.rows * operand.columns, "a definition gives a result of the operand's shape");
  std::vector<std::byte> image(bytes_of(operand));
  device_.download(operand.memory.get(), image);
  const double of_matrix = root_mean_square(expected) + std::numeric_limits<float>::min();
  std::vector<double> found(operand.columns);
  for (std::int64_t row = 0; row < operand.rows; ++row) {
    const Elements stored = row_in(image, operand, row);
    convert_on_host(stored.data, operand.dtype, {found.data(), DType::f64, operand.columns});
    std::fill_n(static_cast<std::byte*>(stored.data), stored.bytes(), filler);
    // In attention, a sequence's first tokens have values several times the others', and rounding errors to match.
    const double typical =
        std::max(of_matrix, root_mean_square(expected.subspan(row * operand.columns, operand.columns)));
    for (std::int64_t column = 0; column < operand.columns; ++column) {
      const double wanted = expected[(row * operand.columns) + column];
      const double allowed = slack * tolerance_of(operand.dtype) * (std::abs(wanted) + typical);
      const double error = std::abs(found[column] - wanted) / allowed;
      result_.error = std::isnan(error) ? std::numeric_limits<double>::infinity() : std::max(result_.error, error);
      if (error <= 1) continue;
      return fail(name, operand,
                  fmt::format("is {:.6g} and not {:.6g} at [{}, {}]", found[column], wanted, row, column));
    }
  }
  if (std::ranges::count(image, filler) != std::ssize(image)) fail(name, operand, "was written out of bounds");
}

void Trial::fail(std::string_view name, const Operand& operand, std::string_view how) {
  constexpr std::array spacings{"dense", "strided", "ragged"};
  if (!result_.failure.empty()) return;
  result_.failure = fmt::format("{} ({} x {}, {}, {}) {}", name, operand.rows, operand.columns, name_of(operand.dtype),
                                spacings[static_cast<std::size_t>(spacing_)], how);
}

}  // namespace zt
