#include "engine/doctor/small_job.hpp"

#include <algorithm>

#include "graph/ops/all.hpp"
#include "models/models.hpp"
#include "plan/verify/verify.hpp"
#include "support/random.hpp"

namespace zt {
namespace {

constexpr std::int64_t steps = 3;

class MadeUpRows final : public Dataset {
 public:
  MadeUpRows(std::int64_t length, std::int64_t vocab_size, bool packed, std::int64_t pairs)
      : summary_{.samples = 1, .examples_per_row = packed ? 4 : 1},
        length_(length),
        vocab_size_(vocab_size),
        pairs_(pairs) {
    if (pairs > 0) summary_.examples_per_row = static_cast<int>(ceil_div(length, example_length(0)));
  }

  [[nodiscard]] const DataSummary& summary() const override { return summary_; }

  void read(std::int64_t sample, const Row& row) const override {
    const auto token = [&](std::int64_t at) {
      return static_cast<std::int32_t>(mix(mix(0, sample), at) % vocab_size_);
    };
    for (std::int64_t at = 0; at < length_; ++at) {
      row.tokens[at] = token(at);
      row.positions[at] = position(sample, at);
      row.labels[at] = is_labelled(sample, at) ? token(at + 1) : no_label;
    }
  }

  [[nodiscard]] std::int64_t label_count(std::int64_t sample) const override {
    std::int64_t count = 0;
    for (std::int64_t at = 0; at < length_; ++at) count += is_labelled(sample, at) ? 1 : 0;
    return count;
  }

  [[nodiscard]] std::vector<PairPlace> pairs(std::int64_t sample) const override {
    std::vector<PairPlace> places;
    const auto half = static_cast<std::int32_t>(example_length(sample));
    for (std::int32_t begin = 0; std::ssize(places) < pairs_; begin += 2 * half)
      places.push_back({begin, begin + half, begin + (2 * half)});
    return places;
  }

 private:
  [[nodiscard]] std::int64_t example_length(std::int64_t sample) const {
    if (pairs_ > 0) return length_ / (2 * pairs_);
    const std::int64_t shortest = ceil_div(length_, summary_.examples_per_row);
    return shortest + static_cast<std::int64_t>(mix(1, sample) % (length_ - shortest + 1));
  }
  [[nodiscard]] std::int32_t position(std::int64_t sample, std::int64_t at) const {
    return static_cast<std::int32_t>(at % example_length(sample));
  }
  [[nodiscard]] bool is_labelled(std::int64_t sample, std::int64_t at) const {
    if (pairs_ > 0 && at >= 2 * pairs_ * example_length(sample)) return false;
    return summary_.examples_per_row == 1 || position(sample, at) >= example_length(sample) / 4;
  }

  DataSummary summary_;
  std::int64_t length_;
  std::int64_t vocab_size_;
  std::int64_t pairs_;  ///< In a row.
};

bool has_sliding_window(const Job& job) {
  return std::ranges::any_of(job.model.units, [&](const Unit& unit) {
    return std::ranges::any_of(unit.graph.nodes, [&](const Node& node) {
      const auto* attention = node.op.as<op::Attention>();
      return attention != nullptr && attention->problem({{node, unit.graph.values}, job.compiled.options}).slides();
    });
  });
}

/// Enough micro-batches to fill the pipeline, and rows as long as one process can work through in seconds.
void shrink_batch(Config& config) {
  constexpr std::int64_t step_tokens = 4096;
  BatchConfig& batch = config.batch;
  const std::int64_t replicas = batch.global_size / (batch.micro_size * batch.accumulation_steps);
  batch.micro_size = std::min<std::int64_t>(batch.micro_size, 2);
  batch.accumulation_steps = std::min(batch.accumulation_steps, std::int64_t{2} * config.pipeline.stages);
  batch.global_size = batch.micro_size * batch.accumulation_steps * replicas;
  const std::int64_t longest = std::clamp<std::int64_t>(step_tokens / batch.global_size, 8, 136);
  config.data.sequence_length = std::min(config.data.sequence_length, round_up(longest, config.parallel.size()));
}

void make_updates_follow_gradients(Config& config) {
  // AdamW would hide a gradient's scale but for an eps far above it, and decay would hide small gradients.
  config.optimizer.eps = 1;
  config.optimizer.weight_decay = 0;
  // Muon would also raise the directions that 16 bits lose to the size of the others.
  config.optimizer.muon_least_norm = 100;
  config.optimizer.lr = 0.05;
  // The first steps must not be spent on finding a scale.
  config.precision.initial_loss_scale = 1024;
}

void compile_and_plan(Job& job, const std::optional<GpuTarget>& gpu) {
  job.compiled = compile(job.model, compile_options(job.config, gpu, job.data.examples_per_row()));
  job.plan = make_plan(job.config, job.profile(), world_size_of(job.config));
  verify(job.plan, job.compiled);
}

}  // namespace

std::shared_ptr<Dataset> made_up_rows(std::int64_t length, std::int64_t vocab_size, bool packed, std::int64_t pairs) {
  return std::make_shared<MadeUpRows>(length, vocab_size, packed || pairs > 0, pairs);
}

Job shrink_job(const Job& real) {
  Job job{.config = real.config, .last_step = steps};
  Config& config = job.config;
  shrink_batch(config);
  make_updates_follow_gradients(config);
  const std::int64_t length = config.data.sequence_length;
  shrink_model(real.model, has_sliding_window(real) ? ceil_div(length, 3) : 0, config.parallel, config.model);
  Problems problems;
  std::optional<Model> model = build_model(config, real.source.folder, problems);
  problems.raise_if_any();
  job.model = std::move(model).value_or(Model{});
  // With one of LoRA's factors at zero, the other's first gradients would be lost in the rounding.
  for (Parameter& parameter : job.model.parameters) {
    NamedTensor& tensor = parameter.parts.front();
    if (tensor.adapter) tensor.initializer = {Initializer::Kind::normal, 0.05F};
  }
  // About as many buckets, and so collectives, as the real job has.
  const double share = static_cast<double>(count_parameters(job.model.parameters).all) /
                       static_cast<double>(count_parameters(real.model.parameters).all);
  config.zero.reduce_bucket_size =
      1 + static_cast<std::int64_t>(share * static_cast<double>(config.zero.reduce_bucket_size));
  job.data.train =
      made_up_rows(length, job.model.vocab_size, real.data.examples_per_row() > 1, config.data.pairs ? 1 : 0);
  compile_and_plan(job, real.compiled.options.gpu);
  return job;
}

Job plain_job(const Job& small) {
  constexpr std::int64_t most_micro_tokens = 1024;
  Job job{.config = small.config, .model = small.model, .data = small.data, .last_step = small.last_step};
  Config& config = job.config;
  config.zero = {};
  config.pipeline = {};
  config.parallel = {};
  config.offload = {};
  config.precision = {};
  config.compile = CompileMode::off;
  config.activation_checkpointing = CheckpointingMode::none;
  BatchConfig& batch = config.batch;
  batch.micro_size = std::clamp<std::int64_t>(most_micro_tokens / config.data.sequence_length, 1, batch.global_size);
  while (batch.global_size % batch.micro_size != 0) --batch.micro_size;
  batch.accumulation_steps = batch.global_size / batch.micro_size;
  compile_and_plan(job, std::nullopt);
  return job;
}

}  // namespace zt
