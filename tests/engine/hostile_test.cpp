#include <fmt/ranges.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "tests/engine/in_process.hpp"

using namespace zt;
using namespace zt::test;

namespace {

/// Holds jobs against the one-rank, eager run of the same model, which the end-to-end tests hold against PyTorch.
class Comparison {
 public:
  void check(const Settings& model, int ranks, const Settings& layout, std::uint64_t seed) {
    INFO(fmt::format("seed {}, {} ranks: {}", seed, ranks, fmt::join(model + layout, " ")));
    if (!references_.contains(model))
      references_[model] = train_in_process(bench_.job(1, model + Settings{"compile.mode=off"}));
    CHECK_THAT(difference(train_in_process(bench_.job(ranks, model + layout), {.seed = seed}), references_.at(model)),
               Catch::Matchers::Equals(""));
  }

 private:
  Workbench bench_;
  std::map<Settings, Outcome> references_;
};

std::string set(std::string_view key, const auto& value) { return fmt::format("{}={}", key, value); }

constexpr const char* tied = "model.tie_word_embeddings=true";
constexpr const char* frozen_start = R"(model.freeze=["model.embed_tokens.*", "model.layers.0.*"])";

}  // namespace

TEST_CASE("random jobs under the hostile communicator train the one-rank model") {
  const std::vector<Settings> models{{},
                                     {tied},
                                     {tied, "model.attention_dropout=0.1", "optimizer.momentum=0.9"},
                                     {frozen_start},
                                     {tied, R"(model.freeze=["*.k_proj.*", "*.layers.3.*", "*layernorm*"])"},
                                     {tied, "optimizer.max_grad_norm=0.01", "optimizer.lr=10"}};
  Comparison comparison;
  for (std::uint64_t seed = 0; seed < 150; ++seed) {
    std::uint64_t draws = 0;
    const auto below = [&](std::uint64_t bound) { return static_cast<int>(mix(seed, draws++) % bound); };
    const auto one_of = [&](const Settings& choices) { return choices[below(choices.size())]; };
    const int stages = 1 + below(3);
    const int replicas = std::array{1, 2, 3, 4, 4, 6}.at(below(6));
    const int groups = replicas > 3 ? 1 + below(2) : 1;
    const Settings layout{
        set("pipeline.stages", stages),
        set("pipeline.schedule", one_of({"1f1b", "gpipe", "interleaved", "zero_bubble"})),
        set("pipeline.partition", one_of({"balanced", "parameters", "uniform"})),
        set("batch.micro_size", below(3) == 0 ? 12 / replicas / (replicas == 4 ? 1 : 2) : 1),
        set("zero.stage", below(4)),
        set("zero.shard_size", replicas / groups),
        set("zero.round_robin_gradients", below(2) == 0),
        set("zero.overlap_comm", below(3) > 0),
        set("zero.contiguous_gradients", below(2) == 0),
        set("zero.reduce_bucket_size", one_of({"300", "1000", "25e6"})),
        set("zero.prefetch_units", below(3)),
        set("compile.mode", one_of({"off", "default", "default", "reduce-overhead"})),
        set("activation_checkpointing.mode", one_of({"none", "selective", "full"})),
    };
    comparison.check(models[below(models.size())], stages * replicas, layout, seed);
  }
}

TEST_CASE("Gemma 4's edges and Qwen3.5's delta rule train the one-rank model on every pipeline") {
  // With the usual eps, these tiny models magnify rounding errors a thousand times.
  const Settings gemma{
      "model.type=gemma4",
      "model.rms_norm_eps=0.1",
      "model.global_head_dim=8",
      "model.sliding_window=3",
      "model.num_kv_shared_layers=4",
      "model.hidden_size_per_layer_input=3",
      "model.vocab_size_per_layer_input=53",
      "optimizer.lr=0.003",
      "optimizer.weight_decay=0",
      R"(model.layer_types=["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "sliding_attention", "full_attention"])"};
  const Settings qwen{"model.type=qwen3_5",
                      "model.rms_norm_eps=0.1",
                      "model.partial_rotary_factor=0.7",
                      "model.linear_num_key_heads=1",
                      "model.linear_num_value_heads=2",
                      "model.linear_key_head_dim=5",
                      "model.linear_value_head_dim=3",
                      R"(model.freeze=["*.A_log", "*.dt_bias"])"};
  const std::vector<Settings> models{gemma, gemma + Settings{frozen_start}, qwen};
  Comparison comparison;
  for (std::uint64_t seed = 0; seed < 24; ++seed) {
    const int stages = 2 + static_cast<int>(seed / 12);
    comparison.check(
        models[seed % 3], stages * (seed % 5 == 0 ? 2 : 1),
        {set("pipeline.stages", stages),
         set("pipeline.schedule", std::array{"1f1b", "gpipe", "interleaved", "zero_bubble"}.at(seed % 4)),
         set("zero.stage", mix(seed, 0) % 4), set("compile.mode", seed % 7 == 0 ? "off" : "default"),
         set("activation_checkpointing.mode", std::array{"none", "selective", "full"}.at(mix(seed, 1) % 3))},
        seed);
  }
}

TEST_CASE("every ZeRO stage, compile mode and checkpointing mode trains the same model, with dropout too") {
  Comparison comparison;
  for (const char* dropout : {"0", "0.1"}) {
    for (int stage = 0; stage <= 3; ++stage) {
      for (const char* mode : {"off", "default"}) {
        for (const char* checkpointing : {"none", "selective", "full"}) {
          comparison.check({set("model.attention_dropout", dropout)}, 2,
                           {set("zero.stage", stage), set("compile.mode", mode), "batch.micro_size=3",
                            set("activation_checkpointing.mode", checkpointing)},
                           stage);
        }
      }
    }
  }
}

TEST_CASE("no combination of the gradient switches reads a bucket before it is written") {
  Comparison comparison;
  for (std::uint64_t seed = 0; seed < 128; ++seed) {
    comparison.check({tied}, 3,
                     {set("zero.stage", seed % 4), set("zero.round_robin_gradients", (seed & 4U) != 0),
                      set("zero.overlap_comm", (seed & 8U) != 0), set("zero.contiguous_gradients", (seed & 16U) != 0),
                      "zero.reduce_bucket_size=400", "batch.micro_size=2"},
                     seed);
  }
}

TEST_CASE("a frozen weight is still there when recomputation needs it") {
  Comparison comparison;
  for (const char* mode : {"off", "default"}) {
    const Settings layout{"zero.stage=3", "activation_checkpointing.mode=full", set("compile.mode", mode)};
    comparison.check({frozen_start}, 3, layout, 1);
    comparison.check({R"(model.freeze=["model.layers.2.*"])"}, 3, layout, 2);
  }
}
