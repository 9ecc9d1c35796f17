#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <numeric>

#include "comm/cuda/nccl_calls.hpp"
#include "engine/cuda/cuda_device.hpp"
#include "support/error.hpp"

namespace zt {
namespace {

using Catch::Matchers::ContainsSubstring;
using Kind = NcclCall::Kind;
using Values = std::vector<float>;

std::span<float> floats(Elements elements) { return {static_cast<float*>(elements.data), std::size_t(elements.count)}; }
Elements elements_of(Values& values) { return {values.data(), DType::f32, std::ssize(values)}; }

/// Buffers are either apart, or overlap in just the way that nccl.h calls in place.
void require_in_place_or_apart(Elements part, Elements whole, int member) {
  const std::span<float> small = floats(part);
  const std::span<float> large = floats(whole);
  const bool apart = small.data() + small.size() <= large.data() || large.data() + large.size() <= small.data();
  REQUIRE((apart || small.data() == large.data() + (member * small.size())));
}

/// Does one collective, of which calls[m] is member m's, as nccl.h describes it.
void play_collective(const std::vector<NcclCall>& calls) {
  const auto members = static_cast<int>(calls.size());
  const NcclCall& first = calls.front();
  Values sum(first.from.count);
  Values joined;
  for (const NcclCall& call : calls) {
    REQUIRE((call.kind == first.kind && call.peer == first.peer && call.from.count == first.from.count));
    REQUIRE(call.from.count > 0);
    std::ranges::transform(sum, floats(call.from), sum.begin(), std::plus());
    joined.insert(joined.end(), floats(call.from).begin(), floats(call.from).end());
  }
  for (int member = 0; member < members; ++member) {
    const NcclCall& call = calls[member];
    const std::span<float> into = floats(call.into);
    if (call.kind == Kind::reduce_scatter) {
      REQUIRE(call.into.count * members == call.from.count);
      require_in_place_or_apart(call.into, call.from, member);
      std::copy_n(&sum[member * into.size()], into.size(), into.begin());
    } else if (call.kind == Kind::all_gather) {
      REQUIRE(call.from.count * members == call.into.count);
      require_in_place_or_apart(call.from, call.into, member);
      std::ranges::copy(joined, into.begin());
    } else {
      // c10d takes one tensor for these.
      REQUIRE(call.from.data == call.into.data);
      if (call.kind == Kind::broadcast) {
        std::copy_n(&joined[call.peer * into.size()], into.size(), into.begin());
      } else if (call.kind == Kind::all_reduce || member == call.peer) {
        std::ranges::copy(sum, into.begin());
      }
    }
  }
}

/// Returns how many collectives the transfer took.
std::size_t play(std::vector<NcclCalls> of_member) {
  for (NcclCalls& calls : of_member) {
    for (; !calls.empty() && calls.front().kind == Kind::copy; calls.erase(calls.begin())) {
      std::ranges::copy(floats(calls.front().from), floats(calls.front().into).begin());
    }
    REQUIRE(calls.size() == of_member.front().size());
  }
  for (std::size_t index = 0; index < of_member.front().size(); ++index) {
    std::vector<NcclCall> together;
    together.reserve(of_member.size());
    for (const NcclCalls& calls : of_member) together.push_back(calls[index]);
    play_collective(together);
  }
  return of_member.front().size();
}

struct Split {
  std::vector<std::int64_t> bounds;
  std::size_t collectives;
};

TEST_CASE("NCCL reduces and gathers equal parts natively, and uneven ones part by part without the empty ones") {
  const Split split = GENERATE(Split{{10, 14, 18, 22}, 1}, Split{{10, 15, 15, 22}, 2}, Split{{0, 0, 0, 12}, 1},
                               Split{{3, 4, 8, 15}, 3});
  const bool gathers_in_place = GENERATE(true, false);
  const auto part = [&](int member) {
    return Range{split.bounds[member], split.bounds[member + 1]}.shifted(-split.bounds[0]);
  };
  std::vector<Values> wholes(3, Values(12));
  std::vector<NcclCalls> calls(3);
  for (int member = 0; member < 3; ++member) {
    std::iota(wholes[member].begin(), wholes[member].end(), 100.0F * static_cast<float>(member));
    calls[member] = reduce_scatter_calls(member, elements_of(wholes[member]),
                                         elements_of(wholes[member]).slice(part(member)), split.bounds);
  }
  CHECK(play(calls) == split.collectives);

  std::vector<Values> sources = wholes;
  for (int member = 0; member < 3; ++member) {
    if (!gathers_in_place) std::ranges::fill(wholes[member], -1);
    const Elements own = elements_of((gathers_in_place ? wholes : sources)[member]).slice(part(member));
    calls[member] = all_gather_calls(member, own, elements_of(wholes[member]), split.bounds);
  }
  CHECK(play(calls) == split.collectives);
  for (const Values& whole : wholes) CHECK(whole == Values{300, 303, 306, 309, 312, 315, 318, 321, 324, 327, 330, 333});
}

TEST_CASE("NCCL is not called for transfers without elements") {
  const std::vector<std::int64_t> bounds{5, 5, 5};
  const std::vector<Parcel> nothing{{{}, 1}};
  CHECK(all_reduce_calls({}).empty());
  CHECK(reduce_scatter_calls(1, {}, {}, bounds).empty());
  CHECK(all_gather_calls(1, {}, {}, bounds).empty());
  CHECK(exchange_calls(nothing, nothing).empty());
}

TEST_CASE("an exchange is one NCCL group that keeps the order of its parcels") {
  Values values(6);
  const auto parcel = [&](int first, int peer) { return Parcel{elements_of(values).slice({first, first + 2}), peer}; };
  const NcclCalls calls = exchange_calls(std::vector{parcel(0, 1), parcel(2, 1)}, std::vector{parcel(4, 3)});
  REQUIRE(calls.size() == 3);
  CHECK((calls[0].kind == Kind::send && calls[0].from.data == values.data() && calls[0].peer == 1));
  CHECK((calls[1].kind == Kind::send && calls[1].from.data == &values[2] && calls[1].peer == 1));
  CHECK((calls[2].kind == Kind::receive && calls[2].into.data == &values[4] && calls[2].peer == 3));
}

TEST_CASE("the device follows run.device and the machine, and every dead end is an error with a way out") {
  using enum DeviceChoice;
  const Gpu hopper{"NVIDIA H100", 0, 90};
  const CudaSurvey two_gpus{true, true, {hopper, hopper}};
  const CudaSurvey no_gpu{true, false, {}, "no NVIDIA driver is installed"};
  const CudaSurvey old_driver{true, true, {}, "CUDA driver version is insufficient", "13.0"};
  const CudaSurvey cpu_build{false, true};
  const CudaSurvey old_gpu{true, true, {hopper, {"Tesla T4", 0, 75}}};

  CHECK(uses_cuda(automatic, 2, two_gpus));
  CHECK(uses_cuda(cuda, 1, old_gpu));
  CHECK_FALSE(uses_cuda(automatic, 8, no_gpu));
  CHECK_FALSE(uses_cuda(automatic, 8, CudaSurvey{}));
  for (const CudaSurvey& survey : {two_gpus, old_driver, cpu_build}) CHECK_FALSE(uses_cuda(cpu, 8, survey));

  const auto refuses = [](DeviceChoice choice, int ranks, const CudaSurvey& survey, const char* cause) {
    CHECK_THROWS_AS(uses_cuda(choice, ranks, survey), InputError);
    CHECK_THROWS_WITH(uses_cuda(choice, ranks, survey),
                      ContainsSubstring(cause) && ContainsSubstring("set run.device = \"cpu\""));
  };
  refuses(cuda, 1, no_gpu, "no NVIDIA GPU is visible");
  refuses(cuda, 1, CudaSurvey{}, "built without CUDA");
  refuses(cuda, 3, two_gpus, "3 ranks, more than its 2 visible GPUs");
  refuses(automatic, 3, two_gpus, "--nproc-per-node 2");
  refuses(automatic, 1, old_driver, "driver version is insufficient");
  refuses(automatic, 1, cpu_build, "ZEROTRAIN_DEVICE=cuda");
  refuses(automatic, 2, old_gpu, "GPU 1, Tesla T4, has compute capability 7.5");
}

TEST_CASE("a GPU's peak comes from its whole model name, and is 0 for one that is not known") {
  CHECK(peak_flops_of("NVIDIA H100 80GB HBM3", DType::bf16) == 989e12);
  CHECK(peak_flops_of("NVIDIA H100 PCIe", DType::f16) == 756e12);
  CHECK(peak_flops_of("NVIDIA A100-SXM4-80GB", DType::bf16) == 312e12);
  CHECK(peak_flops_of("NVIDIA A100-SXM4-80GB", DType::f32) == 19.5e12);
  CHECK(peak_flops_of("NVIDIA L4", DType::bf16) == 121e12);
  CHECK(peak_flops_of("NVIDIA RTX A4000", DType::bf16) == 0);
  CHECK(peak_flops_of("NVIDIA A100-SXM4-40GB MIG 1g.5gb", DType::bf16) == 0);
}

}  // namespace
}  // namespace zt
