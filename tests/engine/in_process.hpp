#pragma once

// Trains a tiny job with the production executor, all ranks in this process, under the hostile communicator.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "engine/trainer.hpp"
#include "support/random.hpp"
#include "tests/comm/hostile.hpp"
#include "tests/engine/late_device.hpp"
#include "tests/support/scratch.hpp"

namespace zt::test {

/// No size divides by 3 or 4. Under SGD without clipping, a wrongly scaled gradient shows in the weights.
inline constexpr std::string_view tiny_job = R"(
[run]
output_dir = "out"
steps = 2
device = "cpu"
[model]
type = "llama"
vocab_size = 53
hidden_size = 14
intermediate_size = 19
num_hidden_layers = 6
num_attention_heads = 2
num_key_value_heads = 1
head_dim = 6
initializer_range = 0.2
[data]
train = ["tokens.bin"]
validation = ["tokens.bin"]
validation_samples = 5
sequence_length = 7
[batch]
global_size = 12
micro_size = 1
[optimizer]
type = "sgd"
lr = 0.1
max_grad_norm = 0
)";

using Settings = std::vector<std::string>;

inline Settings operator+(Settings settings, const Settings& more) {
  settings.insert(settings.end(), more.begin(), more.end());
  return settings;
}

/// A folder with token data, in which jobs are prepared.
class Workbench {
 public:
  Workbench() {
    std::string bytes;
    for (std::uint64_t i = 0; i < 1000; ++i) bytes += {static_cast<char>(mix(1, i) % 53), '\0'};
    folder_.write("tokens.bin", bytes);
  }

  /// `settings` are as for --set.
  [[nodiscard]] Job job(int ranks, const Settings& settings) const {
    return prepare_job({.config = {folder_ / "run.toml", settings},
                        .config_text = std::string(tiny_job),
                        .world_size = ranks,
                        .data_mode = DataMode::read});
  }

 private:
  Scratch folder_;
};

using Weights = std::map<std::string, std::vector<float>>;

struct Outcome {
  std::vector<std::vector<StepResult>> steps_by_rank;
  std::vector<RunState> state_by_rank;
  double validation_loss = 0;
  Weights start, end;

  [[nodiscard]] const std::vector<StepResult>& steps() const { return steps_by_rank.front(); }
};

struct Rig {
  std::uint64_t seed = 0;
  std::function<std::unique_ptr<Device>(int rank)> make_device = [](int) { return std::make_unique<LateDevice>(); };
  /// Called before each instruction, to inject faults.
  std::function<void(int rank, const RunState&, const RankState&, const Instruction&)> before;
};

/// Copies the weights that this rank would save into their places in `weights`.
inline void collect_weights(const RankState& memory, Weights& weights) {
  const SavedPieces saved = memory.saved_pieces();
  for (std::size_t i = 0; i < saved.pieces.size(); ++i) {
    const Piece& piece = saved.pieces[i];
    if (piece.kind != weights_kind) continue;
    std::vector<std::byte> bytes(saved.memory[i].elements.bytes());
    memory.read(saved.memory[i], bytes.data());
    std::vector<float> values(piece.elements.size());
    piece.nf4_block > 0 ? decode_nf4(bytes.data(), piece.nf4_block, values)
                        : convert_on_host(bytes.data(), piece.dtype, {values.data(), DType::f32, std::ssize(values)});
    std::vector<float>& tensor = weights[piece.name];
    tensor.resize(std::max<std::size_t>(tensor.size(), piece.window.index_at(piece.elements.end - 1) + 1), NAN);
    piece.window.for_each_run(piece.elements, [&](Range indices, Range places) {
      std::copy_n(&values[places.begin - piece.elements.begin], places.size(), &tensor[indices.begin]);
    });
  }
}

/// All bits set is a NaN in every floating-point type.
inline void poison(const RankState& memory, BufferId id) {
  const Located place{memory.buffer(id), memory.stage().buffers[id].tier};
  if (place.tier != Tier::disk) memory.write(std::vector(place.elements.bytes() + 1, std::byte{0xff}).data(), place);
}

inline Outcome train_in_process(const Job& job, const Rig& rig = {}) {
  const int ranks = job.plan.mesh.world_size();
  std::vector<Teams> teams;
  std::vector<std::unique_ptr<Device>> devices;
  for (int rank = 0; rank < ranks; ++rank) {
    teams.push_back(teams_of(job.plan, rank));
    devices.push_back(rig.make_device(rank));
  }
  Outcome outcome{std::vector<std::vector<StepResult>>(ranks), std::vector<RunState>(ranks)};
  std::mutex outcome_mutex;
  run_hostile(teams, rig.seed, [&](int rank, Communicator& communicator) {
    Device& device = *devices[rank];
    RunState& state = outcome.state_by_rank[rank] = {.loss_scale = first_loss_scale(job.config.precision)};
    const RankState* memory = nullptr;
    const auto observe = [&](const Program& program, int index) {
      if (index == std::ssize(program.instructions)) return;
      const Instruction& instruction = program.instructions[index];
      if (const auto* release = std::get_if<Release>(&instruction)) poison(*memory, release->buffer);
      if (rig.before) rig.before(rank, state, *memory, instruction);
    };
    Trainer trainer(job, rank, device, communicator, {.observer = observe});
    memory = &trainer.memory();
    for (const BufferId buffer : memory->stage().buffers.ids()) poison(*memory, buffer);
    trainer.memory().load(nullptr, false, job.config.run.seed);
    trainer.share_weights();
    const auto collect = [&](Weights& weights) {
      const std::scoped_lock lock(outcome_mutex);
      collect_weights(*memory, weights);
    };
    collect(outcome.start);
    while (state.step < job.last_step)
      outcome.steps_by_rank[rank].push_back(trainer.step(state, job.config.optimizer.lr));
    const double validation_loss = trainer.validate().value_or(NAN);
    if (rank == 0) outcome.validation_loss = validation_loss;
    collect(outcome.end);
  });
  return outcome;
}

inline double distance(const std::vector<float>& a, const std::vector<float>& b) {
  double squares = 0;
  for (std::size_t i = 0; i < std::max(a.size(), b.size()); ++i) squares += std::pow(double{a.at(i)} - b.at(i), 2);
  return std::sqrt(squares);
}

/// The first way in which two runs differ by more than rounding, or nothing. Each comparison fails on a NaN.
/// `rounding` is a share of the weights, for models with updates that are hardly larger than that.
inline std::string difference(const Outcome& ours, const Outcome& expected, double rounding = 0) {
  const auto close = [](double a, double b) { return std::abs(a - b) <= 1e-4 * std::abs(b); };
  for (const std::vector<StepResult>& steps : ours.steps_by_rank) {
    for (std::size_t i = 0; i < expected.steps().size(); ++i) {
      const Verdict& got = steps.at(i).verdict;
      const Verdict& wanted = expected.steps()[i].verdict;
      if (close(got.loss, wanted.loss) && close(got.grad_norm, wanted.grad_norm)) continue;
      return fmt::format("step {}: loss {} and norm {}, not {} and {}", i + 1, got.loss, got.grad_norm, wanted.loss,
                         wanted.grad_norm);
    }
  }
  if (!close(ours.validation_loss, expected.validation_loss)) return "the validation loss";
  double largest_update = 0;
  for (const auto& [name, wanted] : expected.end)
    largest_update = std::max(largest_update, distance(wanted, expected.start.at(name)));
  for (const auto& [name, wanted] : expected.end) {
    if (ours.start.at(name) != expected.start.at(name)) return "the start of " + name;
    const double error = distance(ours.end.at(name), wanted);
    const double update = distance(wanted, expected.start.at(name));
    // A gradient that all but cancels, as a saturated gate's does, keeps the rounding of the terms that it sums.
    const double size = std::max(distance(wanted, std::vector<float>(wanted.size())), largest_update);
    if (!(error <= (1e-3 * update) + (rounding * size)))
      return fmt::format("the update of {}, of norm {:.3g}, is off by {:.3g}", name, update, error);
  }
  return {};
}

}  // namespace zt::test
