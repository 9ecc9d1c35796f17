// What the kernels promise besides their arithmetic.

#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <limits>
#include <numeric>
#include <thread>

#include "kernels/cpu/cpu_kernels.hpp"
#include "machines.hpp"
#include "support/half.hpp"
#include "support/random.hpp"

namespace zt {
namespace {

std::vector<float> normal(std::uint64_t key, std::int64_t count) {
  std::vector<float> values(static_cast<std::size_t>(count));
  fill_normal(key, 0, 1, values);
  return values;
}

Elements elements(std::vector<float>& values) { return {values.data(), DType::f32, std::ssize(values)}; }

Matrix matrix(std::vector<float>& values, std::int64_t rows) {
  return {values.data(), DType::f32, rows, std::ssize(values) / rows, std::ssize(values) / rows};
}

/// Runs the kernels whose threads' sums must be joined, and returns what they wrote.
std::vector<std::vector<float>> run_reductions(Kernels& kernels) {
  constexpr std::int64_t tokens = 200;
  constexpr std::int64_t heads = 8;
  constexpr std::int64_t head_dim = 33;
  std::vector<std::int32_t> positions(tokens);
  std::iota(positions.begin(), positions.end(), 0);
  std::vector<float> in = normal(1, tokens * heads * head_dim);
  std::vector<float> key = normal(2, tokens * head_dim);
  std::vector<float> out = in;
  std::vector<float> in_gradient = in;
  std::vector<float> key_gradient = key;
  std::vector<float> value_gradient = key;
  std::vector<float> log_sums(heads * tokens);
  std::vector<float> sums(heads * head_dim);
  const AttentionArgs attention{matrix(out, tokens),
                                matrix(in, tokens),
                                matrix(key, tokens),
                                matrix(key, tokens),
                                matrix(log_sums, heads),
                                head_dim,
                                tokens,
                                0,
                                0.2F,
                                positions.data()};
  kernels.run(attention);
  kernels.run(AttentionBackwardArgs{attention, matrix(in, tokens), matrix(in_gradient, tokens),
                                    matrix(key_gradient, tokens), matrix(value_gradient, tokens)});
  kernels.run(ColumnSumArgs{matrix(sums, 1), matrix(in, tokens)});
  kernels.run(MatmulArgs{.out = matrix(in, tokens).block({0, head_dim}, {0, heads * head_dim}),
                         .a = matrix(key, tokens),
                         .b = matrix(out, tokens),
                         .transpose_a = true});
  return {out, in_gradient, key_gradient, value_gradient, sums, in};
}

TEST_CASE("the bits do not depend on the order of the parts, on earlier calls, or on other ranks in the process") {
  int shared_calls = 0;
  const auto backwards = [&](int parts, const std::function<void(int)>& work) {
    ++shared_calls;
    for (int part = parts - 1; part >= 0; --part) work(part);
  };
  const auto expected = run_reductions(*make_cpu_kernels({.threads = 3, .parallel_for = backwards}));
  CHECK(shared_calls == 5);

  std::array<std::vector<std::vector<float>>, 2> results;
  {
    std::vector<std::jthread> ranks;
    ranks.reserve(results.size());
    for (auto& result : results) {
      ranks.emplace_back([&result] {
        const Machine machine = std::move(every_machine()[1]);
        std::vector<float> poison(std::size_t{300} * 300, NAN);
        std::vector<float> product = poison;
        machine.kernels->run(MatmulArgs{matrix(product, 300), matrix(poison, 300), matrix(poison, 300)});
        result = run_reductions(*machine.kernels);
      });
    }
  }
  for (const auto& result : results) CHECK((result == expected));
}

TEST_CASE("small calls stay on one thread") {
  bool shared = false;
  const auto kernels = make_cpu_kernels({.threads = 8, .parallel_for = [&](int, const auto&) { shared = true; }});
  std::vector<float> in = normal(1, 1024);
  std::vector<float> out = in;
  kernels->run(MatmulArgs{matrix(out, 32), matrix(in, 32), matrix(in, 32)});
  kernels->run(ActivationArgs{Activation::silu, matrix(out, 32), matrix(in, 32)});
  kernels->run(ZeroArgs{elements(out)});
  CHECK_FALSE(shared);
  CHECK(out == std::vector<float>(1024));
}

TEST_CASE("an update gives the same bits wherever a shard is cut") {
  for (const Machine& machine : every_machine()) {
    const auto update_in = [&](std::initializer_list<Range> shards) {
      std::vector<float> master = normal(1, 100);
      std::vector<float> gradient = normal(2, 100);
      std::vector<float> first = normal(3, 100);
      std::vector<float> second(100, 0.3F);
      for (const Range shard : shards) {
        machine.kernels->run(AdamwArgs{{elements(master).slice(shard),
                                        {},
                                        elements(gradient).slice(shard),
                                        elements(first).slice(shard),
                                        elements(second).slice(shard),
                                        0.7F,
                                        0.1,
                                        0.1,
                                        0.9,
                                        0.95,
                                        1e-8,
                                        4}});
      }
      return master;
    };
    CHECK(update_in({{0, 100}}) == update_in({{0, 3}, {3, 3}, {3, 18}, {18, 49}, {49, 100}}));
  }
}

TEST_CASE("conversions agree with the scalar ones on every 16-bit value and on the ties between them") {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const auto widen = dtype == DType::bf16 ? from_bf16 : from_f16;
    const auto narrow = dtype == DType::bf16 ? to_bf16 : to_f16;
    std::vector<std::uint16_t> halves(65536);
    std::iota(halves.begin(), halves.end(), 0);
    std::vector<float> points{65519.0F, 65520.0F, 1e9F, std::numeric_limits<float>::max()};
    for (const std::uint16_t bits : halves) {
      points.push_back(widen(bits));
      points.push_back((widen(bits) / 2) + (widen(bits + 1) / 2));
    }
    const auto same = [](float a, float b) { return bits_of(a) == bits_of(b) || (std::isnan(a) && std::isnan(b)); };
    for (const Machine& machine : every_machine()) {
      INFO(machine.name << ", " << name_of(dtype));
      std::vector<float> wide(halves.size());
      machine.kernels->run(CombineArgs{as_row(elements(wide)), as_row({halves.data(), dtype, std::ssize(halves)})});
      CHECK(std::ranges::equal(wide, halves, same, {}, widen));
      std::vector<std::uint16_t> rounded(points.size());
      machine.kernels->run(CombineArgs{as_row({rounded.data(), dtype, std::ssize(rounded)}), as_row(elements(points))});
      // The processor's own conversion takes fp32's subnormal numbers for zeros.
      const bool flushes = dtype == DType::bf16 && machine.name.starts_with("AVX-512 BF16,");
      CHECK(std::ranges::equal(rounded, points, same, widen, [&](float x) {
        return flushes && std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : widen(narrow(x));
      }));
    }
  }
}

TEST_CASE("an infinity or a NaN anywhere reaches the loss and the squared norm") {
  for (const Machine& machine : every_machine()) {
    for (const float bad : {INFINITY, NAN}) {
      for (const std::size_t at : {0U, 17U, 36U}) {
        INFO(machine.name << ": " << bad << " at " << at);
        std::vector<float> values = normal(1, 37);
        values[at] = bad;
        const std::int32_t label = 1;
        double loss = 0;
        double squares = 0;
        machine.kernels->run(CrossEntropyArgs{matrix(values, 1), &label, &loss});
        machine.kernels->run(AddSquaresArgs{elements(values), &squares});
        CHECK_FALSE(std::isfinite(loss));
        CHECK_FALSE(std::isfinite(squares));
      }
    }
  }
}

TEST_CASE("the caller's arithmetic keeps its subnormals") {
  std::vector<float> values(3, 1);
  make_cpu_kernels({})->run(ZeroArgs{elements(values)});
  const volatile float least_normal = std::numeric_limits<float>::min();
  CHECK(bits_of(least_normal / 2) != 0);
}

}  // namespace
}  // namespace zt
