#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "fenced_gpu.hpp"
#include "tests/engine/in_process.hpp"

namespace zt::test {
namespace {

const Settings small{"model.num_hidden_layers=2", "model.head_dim=8", "batch.global_size=6", "batch.micro_size=2",
                     "data.validation_samples=2"};
const Rig on_fenced_gpu{.make_device = [](int) { return std::make_unique<FencedGpu>(); }};
const Rig on_several_gpus{.make_device = [](int) { return std::make_unique<FencedGpu>(/*open=*/true); }};

Settings packed_examples(Scratch& folder) {
  std::string lines;
  for (std::uint64_t i = 0; i < 60; ++i) {
    const auto text = [&](std::uint64_t key) {
      return std::string(1 + (mix(key, i) % 5), static_cast<char>('0' + (i % 5)));
    };
    lines += fmt::format("{{\"prompt\": \"{}\", \"completion\": \"{}\"}}\n", text(1), text(2));
  }
  folder.write("examples.jsonl", lines);
  const std::string file = folder / "examples.jsonl";
  ::setenv("ZEROTRAIN_DATA_CACHE", (folder / "cache").c_str(), /*overwrite=*/1);
  return {"data.train=" + file, "data.validation=" + file, "data.sequence_length=19", "model.vocab_size=256"};
}

TEST_CASE("the engine trains on a GPU's terms, with the CUDA kernels and replayed graphs, what it trains on a CPU") {
  const Settings variant = GENERATE(Settings{"optimizer.type=adamw", "optimizer.lr=0.001", "optimizer.eps=0.001"},
                                    Settings{"model.attention_dropout=0.2", "activation_checkpointing.mode=full"},
                                    Settings{"model.type=mistral", "model.sliding_window=3", "model.vocab_size=1031"});
  CAPTURE(variant);
  const Workbench bench;
  const Outcome ours =
      train_in_process(bench.job(1, small + variant + Settings{"compile.mode=reduce-overhead"}), on_fenced_gpu);
  CHECK_THAT(difference(ours, train_in_process(bench.job(1, small + variant))), Catch::Matchers::Equals(""));
}

TEST_CASE("the CUDA kernels train, in replayed spans on context and tensor ranks, what a CPU trains") {
  const Settings model =
      small + Settings{"model.hidden_size=16",   "model.num_attention_heads=4", "model.intermediate_size=20",
                       "data.sequence_length=8", "model.attention_dropout=0.2", "model.attention_bias=true"};
  const Settings layout{"parallel.tensor=2", "parallel.context=2", "compile.mode=reduce-overhead"};
  const Workbench bench;
  CHECK_THAT(difference(train_in_process(bench.job(4, model + layout), on_several_gpus),
                        train_in_process(bench.job(1, model))),
             Catch::Matchers::Equals(""));
}

TEST_CASE("the CUDA kernels route tokens, in replayed graphs on expert ranks, as a CPU does") {
  const Settings model =
      small + Settings{"model.type=gpt_oss",          "model.num_local_experts=4",  "model.sliding_window=3",
                       "model.num_experts_per_tok=2", "experts.balance_weight=0.5", "batch.global_size=4"};
  const Settings layout{"parallel.expert=2", "compile.mode=reduce-overhead"};
  const Workbench bench;
  CHECK_THAT(difference(train_in_process(bench.job(2, model + layout), on_several_gpus),
                        train_in_process(bench.job(1, model))),
             Catch::Matchers::Equals(""));
}

TEST_CASE("offloading, Muon and NF4 train on a GPU's terms what a CPU trains without offloading") {
  const auto [model, offload] =
      GENERATE(std::pair(Settings{"optimizer.type=adamw", "optimizer.eps=1"},
                         Settings{"offload.optimizer=host", "offload.weights=host", "offload.activations=host"}),
               std::pair(Settings{"optimizer.type=muon", "optimizer.eps=1", "optimizer.lr=0.01"},
                         Settings{"offload.optimizer=disk"}),
               std::pair(Settings{"lora.base_dtype=nf4", "model.hidden_size=16"}, Settings{"offload.weights=host"}));
  CAPTURE(model, offload);
  const Workbench bench;
  const Outcome ours =
      train_in_process(bench.job(1, small + model + offload + Settings{"compile.mode=reduce-overhead"}), on_fenced_gpu);
  CHECK_THAT(difference(ours, train_in_process(bench.job(1, small + model))), Catch::Matchers::Equals(""));
}

TEST_CASE("in bf16, moves that convert, moments that round at random and fp8 products follow the CPU's") {
  const Settings variant =
      GENERATE(Settings{"offload.optimizer=host", "precision.main_grad=false"},
               Settings{"offload.weights=host", "optimizer.state_dtype=bf16", "optimizer.momentum=0.9"},
               Settings{"precision.products=fp8"});
  CAPTURE(variant);
  const Workbench bench;
  const Job job =
      bench.job(1, small + variant + Settings{"precision.dtype=bf16", "model.hidden_size=16", "run.steps=1"});
  const Outcome ours = train_in_process(job, on_fenced_gpu);
  const Outcome expected = train_in_process(job);
  const double tolerance = job.config.precision.products == Products::fp8 ? 0.3 : 0.05;
  for (const auto& [name, wanted] : expected.end) {
    CAPTURE(name);
    CHECK(distance(ours.end.at(name), wanted) < tolerance * distance(wanted, expected.start.at(name)));
  }
  CHECK(std::abs((ours.validation_loss / expected.validation_loss) - 1) < tolerance / 20);
}

TEST_CASE("examples in 16 bits go through flash attention if they are packed, else through cuDNN, and follow fp32") {
  const auto [dtype, pack] =
      GENERATE(std::pair<std::string, bool>("bf16", true), std::pair<std::string, bool>("fp16", true),
               std::pair<std::string, bool>("fp16", false));
  Scratch folder;
  const Workbench bench;
  const Settings settings = small + packed_examples(folder) +
                            Settings{"model.vocab_size=1031", "model.hidden_size=16", fmt::format("data.pack={}", pack),
                                     fmt::format("data.sequence_length={}", pack ? 19 : 128)};
  const Job job = bench.job(1, settings + Settings{"precision.dtype=" + dtype, "compile.mode=reduce-overhead"});
  REQUIRE((job.data.examples_per_row() > 2) == pack);
  const Outcome ours = train_in_process(job, on_fenced_gpu);
  const Outcome expected = train_in_process(bench.job(1, settings));
  const double tolerance = dtype == "bf16" ? 0.03 : 0.004;
  for (const auto& [name, wanted] : expected.end) {
    CAPTURE(name);
    CHECK(distance(ours.end.at(name), wanted) < 2 * tolerance * distance(wanted, expected.start.at(name)));
  }
  CHECK(std::abs((ours.validation_loss / expected.validation_loss) - 1) < tolerance / 10);
}

TEST_CASE("the fenced GPU refuses the host's memory, and the host cannot read its memory") {
  FencedGpu gpu;
  const std::shared_ptr<std::byte> memory = gpu.allocate(16);
  std::array<float, 4> on_host{};
  const Matrix theirs = as_row({on_host.data(), DType::f32, 4});
  const Matrix own = as_row({memory.get(), DType::f32, 4});
  gpu.kernels().run(CombineArgs{.out = own, .a = own});
  CHECK_THROWS_WITH(gpu.kernels().run(CombineArgs{.out = own, .a = theirs}),
                    Catch::Matchers::ContainsSubstring("host's memory"));
  // Where a load would be a segfault, the kernel reports an error.
  std::array<int, 2> ends{};
  REQUIRE(::pipe(ends.data()) == 0);
  CHECK(::write(ends[1], memory.get(), 16) == -1);
  for (const int end : ends) ::close(end);
}

}  // namespace
}  // namespace zt::test
