#pragma once

// Checkpoints of made-up tensors, whose every element can be told from the rest.

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/safetensors.hpp"
#include "checkpoint/saver.hpp"
#include "support/folders.hpp"
#include "support/random.hpp"
#include "tests/support/scratch.hpp"

namespace zt::test {

using Catch::Matchers::ContainsSubstring;
using Steps = std::vector<std::int64_t>;
using Names = std::vector<std::string>;

inline std::string content_of(const fs::path& path) { return read_bytes(path, std::int64_t{1} << 30U); }

inline void flip_byte(const fs::path& path, std::int64_t offset) {
  std::string content = content_of(path);
  content.at(offset) ^= 1;
  write_durably(path, content);
}

/// Multiples of 1/16 below 8, which every dtype holds exactly.
inline std::vector<float> made_up(const std::string& name, StateKind kind, Range elements, std::int64_t step) {
  const std::uint64_t key = mix(mix(step, name), kind);
  std::vector<float> values(elements.size());
  for (std::int64_t i = 0; i < elements.size(); ++i)
    values[i] = static_cast<float>(mix(key, elements.begin + i) % 128) / 16;
  return values;
}

inline std::vector<float> read_floats(const TensorSource& source, const std::string& name, Range elements,
                                      StateKind kind = weights_kind) {
  std::vector<float> values(elements.size());
  source.read(name, kind, elements, {values.data(), DType::f32, elements.size()});
  return values;
}

inline Parameter parameter(const std::string& name, const std::vector<std::int64_t>& shape, bool trainable = true) {
  const bool adapter = name.find(".lora_") != std::string::npos;
  return {{{name, shape, {}, adapter, {0, count_elements(shape).value()}}}, shape, trainable};
}

/// The savers of all of one job's ranks. Each tensor is cut evenly among them; frozen ones are kept in bf16.
struct SavingJob {
  fs::path run_dir;
  int ranks = 1;
  std::string attempt = "first";
  int keep = 0;
  Parameters parameters{parameter("frozen.weight", {3, 5}, false), parameter("matrix.weight", {7, 11}),
                        parameter("tiny.bias", {2})};
  RunDescription run{.config_toml = "[run]\nseed = 1\n",
                     .model_config = R"({"model_type": "llama", "vocab_size": 300, "eos_token_id": [2, 999]})",
                     .tokenizer = "bytes"};
  std::function<void()> while_waiting;
  std::vector<std::unique_ptr<Saver>> savers;

  [[nodiscard]] std::vector<Piece> pieces(int rank) const {
    std::vector<Piece> all;
    for (const Parameter& one : parameters) {
      const Range own{one.elements() * rank / ranks, one.elements() * (rank + 1) / ranks};
      all.push_back({one.parts[0].name, "weights", own, one.trainable ? DType::f32 : DType::bf16, !one.trainable});
      if (!one.trainable) continue;
      all.push_back({one.parts[0].name, "first_moment", own});
      all.push_back({one.parts[0].name, "second_moment", own});
    }
    return all;
  }
  Saver& saver(int rank) {
    for (int next = static_cast<int>(savers.size()); next < ranks; ++next) {
      savers.push_back(std::make_unique<Saver>(SaverOptions{run_dir, attempt, next, ranks, keep, run,
                                                            list_tensors(parameters), pieces(next), while_waiting}));
    }
    return *savers.at(rank);
  }
  [[nodiscard]] FillPiece filler(int rank, std::int64_t step) const {
    return [own = pieces(rank), step](std::size_t index, Range within, Elements into) {
      const Piece& piece = own.at(index);
      convert_on_host(made_up(piece.name, piece.kind, within.shifted(piece.elements.begin), step).data(), DType::f32,
                      into);
    };
  }
  void start(int rank, std::int64_t step) {
    saver(rank).save({.step = step}, filler(rank, step));
    saver(rank).confirm();
  }
  Checkpoint save(std::int64_t step) {
    for (int rank = 0; rank < ranks; ++rank) start(rank, step);
    for (int rank = 0; rank < ranks; ++rank) saver(rank).wait();
    return Checkpoint(checkpoint_folder(run_dir, step));
  }
};

}  // namespace zt::test
