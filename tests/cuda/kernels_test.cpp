#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <numeric>
#include <vector>

#include "emulated_gpu.hpp"
#include "engine/cuda/staging.hpp"
#include "engine/doctor/kernel_check.hpp"
#include "kernels/cuda/threads.cuh"
#include "support/error.hpp"

namespace zt {
namespace {

using Catch::Matchers::ContainsSubstring;

void require_all_pass(Device& device, DType dtype) {
  const std::vector<KernelResult> results = check_kernels(device, dtype);
  REQUIRE(results.size() == 40);
  for (const KernelResult& result : results) {
    CAPTURE(result.kernel, name_of(dtype), result.error, result.failure);
    CHECK(result.failure.empty());
    // The start-up check must not be so near its limit that a GPU's other order of sums could trip it.
    CHECK(result.error < 0.5);
  }
}

TEST_CASE("the CUDA kernels match their ATen definitions on dense, strided and ragged operands") {
  EmulatedGpu gpu;
  require_all_pass(gpu, GENERATE(DType::f32, DType::bf16, DType::f16));
}

TEST_CASE("the CUDA kernels match with threads in reverse order, and a workspace that makes blocks loop") {
  EmulatedGpu gpu(72 << 10);
  emulator::backwards = true;
  require_all_pass(gpu, DType::f32);
  emulator::backwards = false;
}

TEST_CASE("they match on a GPU before sm_90, where whole rows go to flash attention") {
  EmulatedGpu gpu(cuda::workspace_bytes, {.compute_capability = 80});
  require_all_pass(gpu, DType::bf16);
}

TEST_CASE("the CPU kernels pass the same check") {
  require_all_pass(*make_cpu_device(1), GENERATE(DType::f32, DType::bf16, DType::f16));
}

TEST_CASE("a mismatch stops the run, names the kernel and suggests compile.mode = off") {
  /// Spoils what the check reads back from some point on, as a faulty kernel would.
  struct Faulty : EmulatedGpu {
    std::size_t spoiled_byte = 0;
    void download(const void* from, std::span<std::byte> into) override {
      EmulatedGpu::download(from, into);
      // Only combine's first case has this size.
      if (into.size() == ((5 * 2120) + 128) * sizeof(float)) into[spoiled_byte] ^= std::byte{0x40};
    }
  } gpu;
  const auto [byte, how] = GENERATE(std::pair(64 * 4 + 3, " at [0, 0]"), std::pair(63 * 4, "out of bounds"));
  gpu.spoiled_byte = byte;
  REQUIRE_THROWS_WITH(require_sound_kernels(gpu, DType::f32),
                      ContainsSubstring("the fused kernel combine does not match") && ContainsSubstring(how) &&
                          ContainsSubstring("compile.mode = \"off\""));
}

TEST_CASE("sums and embedding gradients are right when the workspace holds only a few partial results") {
  EmulatedGpu gpu(32);
  std::vector<float> values(9001, 2);
  double total = 1;
  gpu.kernels().run(AddSquaresArgs{{values.data(), DType::f32, 9001}, &total});
  CHECK(total == 1 + (4 * 9001));

  const std::vector<std::int32_t> indices{2, 0, 2, 2, 0, 2, 3, 2, 2, 0, 2};
  std::vector<float> table(4, 7);
  gpu.kernels().run(EmbeddingBackwardArgs{
      {values.data(), DType::f32, 11, 1, 1}, {table.data(), DType::f32, 4, 1, 1}, indices.data()});
  CHECK(table == std::vector<float>{6, 0, 14, 2});

  double loss = 0;
  gpu.kernels().run(CrossEntropyArgs{{values.data(), DType::f32, 11, 8, 8}, indices.data(), &loss});
  CHECK(std::abs(loss - (11 * std::log(8.0))) < 1e-5);
}

TEST_CASE("an overflow reaches the gradient norm and the loss") {
  EmulatedGpu gpu;
  std::vector<float> values(3000, 1);
  values[2999] = GENERATE(INFINITY, NAN);
  double total = 0;
  double loss = 0;
  const std::int32_t label = 0;
  gpu.kernels().run(AddSquaresArgs{{values.data(), DType::f32, 3000}, &total});
  gpu.kernels().run(CrossEntropyArgs{as_row({values.data(), DType::f32, 3000}), &label, &loss});
  CHECK_FALSE(std::isfinite(total));
  CHECK_FALSE(std::isfinite(loss));
}

TEST_CASE("aligned rows move 16 bytes at a time, and others element by element") {
  EmulatedGpu gpu;
  alignas(16) std::array<std::uint16_t, 41> narrow{};
  alignas(16) std::array<float, 41> wide{};
  const auto accesses_from = [&](int first) {
    emulator::wide_accesses = 0;
    gpu.kernels().run(CombineArgs{as_row({&wide[first], DType::f32, 35}), as_row({&narrow[first], DType::bf16, 35})});
    return emulator::wide_accesses;
  };
  CHECK(accesses_from(0) == (32 * (2 + 4)) / 16);
  CHECK(accesses_from(1) == 0);
}

TEST_CASE("a block's second reduction does not disturb threads that still read its first") {
  std::array<int, cuda::block_threads> results{};
  void (*const kernel)(int*) = [](int* into) {
    const int first = cuda::reduce_block(1, cuda::Sum{});
    into[threadIdx.x] = first + cuda::reduce_block(1000, cuda::Sum{});
  };
  cuda::launch({}, {}, kernel, results.data());
  CHECK(std::ranges::count(results, 1001 * cuda::block_threads) == cuda::block_threads);
}

TEST_CASE("the emulator refuses what would hang or fault on a GPU") {
  const auto run = [](void (*kernel)(), cuda::Grid grid = {}) { cuda::launch({}, grid, kernel); };
  CHECK_THROWS_WITH(run([] { threadIdx.x < 100 ? __syncthreads() : void(); }), ContainsSubstring("barrier"));
  CHECK_THROWS_WITH(run([] { threadIdx.x == 7 ? 0 : __shfl_xor_sync(~0U, 1, 1); }), ContainsSubstring("shuffle"));
  CHECK_THROWS_WITH(run([] {}, {1, 70000}), ContainsSubstring("invalid configuration"));
  CHECK_THROWS_WITH(run([] {
                      alignas(16) std::array<float, 8> values{};
                      __stwb(reinterpret_cast<uint4*>(&values[1]), uint4{});
                    }),
                    ContainsSubstring("misaligned"));
}

TEST_CASE("attention goes to LibTorch wherever LibTorch can take it") {
  alignas(16) static std::array<std::byte, 32> memory;
  GpuTarget target;
  const auto route = [&](DType dtype, std::int64_t head_dim, const std::function<void(AttentionArgs&)>& change = {}) {
    const Matrix matrix{memory.data(), dtype, 256, 2 * head_dim, 6 * head_dim};
    AttentionArgs args{matrix, matrix, matrix, matrix, {}, head_dim, /*sequence_length=*/128};
    if (change) change(args);
    return route_of(args, target);
  };
  using enum AttentionRoute;
  CHECK(route(DType::bf16, 128) == cudnn);
  CHECK(route(DType::bf16, 192) == flash);
  CHECK(route(DType::bf16, 128, [](auto& args) { args.sequence_length = 64; }) == flash);
  CHECK(route(DType::bf16, 64, [](auto& args) { args.window = 9; }) == flash);
  CHECK(route(DType::f16, 64, [](auto& args) { args.segments.count = 40; }) == flash);
  CHECK(route(DType::f32, 12, [](auto& args) { args.window = 4096; }) == efficient);
  CHECK(route(DType::bf16, 12) == blockwise);
  CHECK(route(DType::bf16, 512) == efficient);
  CHECK(route(DType::bf16, 512, [](auto& args) { args.segments.count = 40; }) == blockwise);
  CHECK(route(DType::bf16, 64, [](auto& args) { args.mask.probability = 0.1F; }) == blockwise);
  CHECK(route(DType::bf16, 64, [](auto& args) { args.value.data = &memory[2]; }) == blockwise);
  CHECK(route(DType::f32, 64, [](auto& args) { args.segments.count = 40; }) == blockwise);
  target = GENERATE(GpuTarget{.compute_capability = 89}, GpuTarget{.deterministic = true});
  CHECK(route(DType::bf16, 128) == flash);
}

TEST_CASE("cuDNN's results are right wherever they are to lie, though its plan knows one layout") {
  EmulatedGpu gpu;
  constexpr std::int64_t length = 128;
  alignas(16) std::array<std::uint16_t, length * 8> zeros{};
  alignas(16) std::array<std::uint16_t, length * 8> ones{};
  ones.fill(to_bf16(1));
  std::array<float, length> sums{};
  const Matrix log_sum_exp{sums.data(), DType::f32, 1, length, length};
  const auto matrix = [](auto& values, std::int64_t stride = 8) {
    return Matrix{values.data(), DType::bf16, length, 8, stride};
  };
  std::vector<std::uint16_t> first_results;
  for (const std::int64_t stride : {8, 16}) {
    alignas(16) std::array<std::uint16_t, length * 16> out{};
    const AttentionArgs args{matrix(out, stride), matrix(zeros), matrix(zeros), matrix(ones), log_sum_exp, 8, length};
    REQUIRE(route_of(args, GpuTarget{}) == AttentionRoute::cudnn);
    gpu.kernels().run(args);
    std::vector<std::uint16_t> results(out.begin(), out.end());
    std::erase(results, 0);
    if (first_results.empty()) first_results = results;
    CHECK(results.size() == length * 8);
    CHECK(results == first_results);
    CHECK(out[(3 * stride) + 7] == to_bf16(1));
  }
}

TEST_CASE("the loss and the norm's backward pass read each operand once") {
  EmulatedGpu gpu;
  constexpr std::int64_t rows = 3;
  constexpr std::int64_t columns = 4096;
  constexpr std::int64_t pass = rows * columns * 2 / 16;
  std::vector<std::uint16_t> values(rows * columns);
  const Matrix matrix{values.data(), DType::bf16, rows, columns, columns};
  const std::array<std::int32_t, rows> labels{};
  const float scale = 1;
  double loss = 0;
  emulator::wide_accesses = 0;
  gpu.kernels().run(CrossEntropyArgs{matrix, labels.data(), &loss, &scale});
  CHECK(emulator::wide_accesses == 2 * pass);  // The logits in, and their gradient out.
  emulator::wide_accesses = 0;
  gpu.kernels().run(
      NormBackwardArgs{NormKind::layer, 1e-5F, matrix, matrix, matrix.block({0, 1}, {0, columns}), matrix});
  CHECK(emulator::wide_accesses == 4 * pass);  // The input, the weight and the gradient in, and a gradient out.
}

TEST_CASE("uploads arrive whole though their source is reused, and the host waits only when the ring is full") {
  CUstream_st stream;
  Staging staging(&stream, 1024);
  std::vector<int> on_device(6000);
  std::int64_t done = 0;
  const auto upload = [&](int count) {
    std::vector<int> values(count);
    std::iota(values.begin(), values.end(), done);
    staging.upload(std::as_bytes(std::span(values)), &on_device[done]);
    std::ranges::fill(values, -1);
    done += count;
  };
  for (int small = 0; small < 30; ++small) upload(5);
  CHECK(stream.host_waits == 0);
  for (const int count : {3001, 1, 256, 2592}) upload(count);
  CHECK(stream.host_waits > 0);
  cudaStreamSynchronize(&stream);
  std::vector<int> expected(6000);
  std::iota(expected.begin(), expected.end(), 0);
  CHECK(on_device == expected);
}

}  // namespace
}  // namespace zt
