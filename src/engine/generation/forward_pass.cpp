#include "engine/generation/forward_pass.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/executor.hpp"
#include "engine/runners/runners.hpp"
#include "models/models.hpp"

namespace zt {
namespace {

/// How far a text may grow before it is planned, and the weights are loaded, again.
constexpr std::int64_t room_to_grow = 512;

class OneRow final : public Dataset {
 public:
  explicit OneRow(std::span<const std::int32_t> tokens) : tokens_(tokens) {}

  [[nodiscard]] const DataSummary& summary() const override { return summary_; }
  [[nodiscard]] std::int64_t label_count(std::int64_t /*sample*/) const override { return 0; }
  void read(std::int64_t /*sample*/, const Row& row) const override {
    std::ranges::copy(tokens_, row.tokens.begin());
    std::iota(row.positions.begin(), row.positions.end(), 0);
  }

 private:
  DataSummary summary_{.samples = 1};
  std::span<const std::int32_t> tokens_;
};

Config config_for(std::int64_t length, DType dtype) {
  Config config;
  config.data.sequence_length = length;
  config.batch = {.global_size = 1, .micro_size = 1, .accumulation_steps = 1};
  config.precision.dtype = dtype;
  return config;
}

}  // namespace

struct ForwardPass::Evaluation {
  Evaluation(const Model& model, std::int64_t length, DType dtype, Device& device)
      : config(config_for(length, dtype)),
        compiled(compile(model, compile_options(config, std::nullopt, 1))),
        plan(make_evaluation_plan(config, compiled.profile, 1)),
        memory(plan, compiled.profile.parameters, 0, device),
        batches(config, 1, 0, device),
        runner(make_unit_runner(compiled, device)),
        executor({plan, compiled.profile, memory, batches, *runner, device}) {}

  Config config;
  CompiledModel compiled;
  Plan plan;
  RankState memory;
  Batches batches;
  std::unique_ptr<UnitRunner> runner;
  Executor executor;
};

ForwardPass::ForwardPass(Model model, const TensorSource& weights, DType dtype, Device& device)
    : model_(std::move(model)),
      weights_(weights),
      dtype_(dtype),
      device_(device),
      logits_(device.allocate(model_.vocab_size * size_of(DType::f32))) {
  for (Parameter& parameter : model_.parameters) parameter.trainable = false;
}

ForwardPass::~ForwardPass() = default;

std::vector<float> ForwardPass::next_logits(std::span<const std::int32_t> tokens) {
  const std::int64_t length = std::ssize(tokens);
  if (!evaluation_ || evaluation_->config.data.sequence_length < length) {
    evaluation_.reset();
    evaluation_ = std::make_unique<Evaluation>(model_, length + room_to_grow, dtype_, device_);
    evaluation_->memory.load(&weights_, false, 0);
  }
  Batches& batches = evaluation_->batches;
  batches.upload(batches.read(OneRow(tokens), 0, 0), 1);
  std::vector<float> logits(model_.vocab_size);
  const StepActions actions{
      .agree = [&] { device_.download(logits_.get(), std::as_writable_bytes(std::span(logits))); },
      .sampling = {length, as_row({logits_.get(), DType::f32, model_.vocab_size})}};
  evaluation_->executor.run(evaluation_->memory.stage().evaluate, actions, {});
  if (const float cap = model_.logit_cap; cap > 0) {
    for (float& logit : logits) logit = cap * std::tanh(logit / cap);
  }
  return logits;
}

}  // namespace zt
