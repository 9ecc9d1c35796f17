#include "engine/trainer.hpp"

#include <algorithm>
#include <cmath>

#include "engine/runners/runners.hpp"
#include "support/machine.hpp"

namespace zt {

Trainer::Trainer(const Job& job, int rank, Device& device, Communicator& communicator, Hooks hooks)
    : job_(job),
      rank_(rank),
      device_(device),
      communicator_(communicator),
      hooks_(std::move(hooks)),
      memory_(job.plan, job.profile().parameters, rank, device, job.config.offload_folder()),
      batches_(job.config, job.compiled.options.examples_per_row, job.plan.mesh.index_in(data_axes, rank), device),
      runner_(make_unit_runner(job.compiled, device)),
      executor_({job.plan, job.profile(), memory_, batches_, *runner_, device, &communicator,
                 job.config.compile == CompileMode::reduce_overhead}),
      optimizer_(job.config, memory_, device),
      orthogonaliser_(
          {job.plan, job.profile().parameters, memory_, device, communicator, job.config.optimizer.muon_least_norm}),
      reports_(job.plan.mesh.world_size()),
      reports_on_device_(device.allocate(std::ssize(reports_) * std::int64_t{sizeof(Report)})) {
  for (std::int64_t other = 0; other <= std::ssize(reports_); ++other) {
    report_bounds_.push_back(other * std::int64_t{sizeof(Report) / sizeof(double)});
  }
}

void Trainer::share_weights() { executor_.run(memory_.stage().share, {}, {}); }

Trainer::Report* Trainer::own_report() const { return reinterpret_cast<Report*>(reports_on_device_.get()) + rank_; }

std::int64_t Trainer::begin_program(HostBatch batch, double loss_scale) {
  const std::int64_t terms = batch.terms;
  batches_.upload(std::move(batch), loss_scale);
  device_.kernels().run(ZeroArgs{{own_report(), DType::u8, sizeof(Report)}});
  return terms;
}

Trainer::Report Trainer::agree(double squares_on_host) {
  const Requests requests = hooks_.requests ? hooks_.requests() : Requests{};
  const AllocatorCounts counts = device_.take_counts();
  const Report own{.stop = requests.stop ? 1.0 : 0.0,
                   .save = requests.save ? 1.0 : 0.0,
                   .peak_bytes = static_cast<double>(counts.peak_bytes),
                   .peak_rss_bytes = static_cast<double>(peak_rss_bytes()),
                   .allocations = static_cast<double>(counts.allocations),
                   .squares_on_host = squares_on_host};
  device_.upload(std::as_bytes(std::span(&own, 1)).subspan(offsetof(Report, stop)), &own_report()->stop);
  // A gather and not a sum: some fields need their maximum, and adding on the host fixes the order.
  if (reports_.size() > 1) {
    const Elements all{reports_on_device_.get(), DType::f64, report_bounds_.back()};
    const Elements part = all.slice({report_bounds_[rank_], report_bounds_[rank_ + 1]});
    communicator_.wait(communicator_.all_gather(Team::world, part, all, report_bounds_));
  }
  device_.download(reports_on_device_.get(), std::as_writable_bytes(std::span(reports_)));
  Report total;
  for (const Report& report : reports_) {
    for (const auto field :
         {&Report::loss_sum, &Report::squares, &Report::balance, &Report::load, &Report::reward, &Report::preferred})
      total.*field += report.*field;
    total.squares += report.squares_on_host;
    for (const auto field :
         {&Report::stop, &Report::save, &Report::peak_bytes, &Report::peak_rss_bytes, &Report::allocations}) {
      total.*field = std::max(total.*field, report.*field);
    }
  }
  return total;
}

HostBatch Trainer::batch_of_next_step(const RunState& state) {
  const auto read = [this](std::pair<std::int64_t, std::int64_t> from) {
    return batches_.read(*job_.data.train, from.first, from.second, train_references_);
  };
  const std::pair wanted(state.samples_consumed, state.step + 1);
  HostBatch batch = read_ahead_.valid() && read_ahead_from_ == wanted ? read_ahead_.get() : read(wanted);
  // Token files are mapped, so reading can wait for a disk. It happens while the step before it computes.
  read_ahead_from_ = {wanted.first + job_.config.batch.global_size, wanted.second + 1};
  read_ahead_ = std::async(std::launch::async, read, read_ahead_from_);
  return batch;
}

StepResult Trainer::step(RunState& state, double lr) {
  HostBatch rows = batch_of_next_step(state);
  StepResult result{.loss_scale = state.loss_scale, .real_tokens = rows.real_tokens};
  const std::int64_t terms = begin_program(std::move(rows), state.loss_scale);
  const auto agree_on_step = [&] {
    const Report total = agree(optimizer_.add_squares(&own_report()->squares));
    result.verdict = terms == 0
                         ? verdict_without_labels()
                         : judge_step(job_.config, state, total.loss_sum / static_cast<double>(terms), total.squares);
    const auto routed_rows = static_cast<double>(job_.config.batch.global_size * std::max(job_.model.routed_layers, 1));
    result.balance_loss = total.balance / routed_rows;
    result.busiest_expert = total.load / routed_rows;
    result.reward_margin = total.reward / static_cast<double>(terms);
    result.reward_accuracy = total.preferred / static_cast<double>(terms);
    result.requests = {.stop = total.stop > 0, .save = total.save > 0};
    result.counts = {static_cast<std::int64_t>(total.peak_bytes), static_cast<std::int64_t>(total.allocations)};
    result.peak_rss_bytes = static_cast<std::int64_t>(total.peak_rss_bytes);
  };
  const auto optimize = [&](const auto& instruction) {
    if (!result.verdict.skipped) optimizer_.apply(instruction, {result.verdict.gradient_scale, lr, state.updates + 1});
  };
  const auto orthogonalise = [&](const Orthogonalise& batch) {
    if (!result.verdict.skipped) orthogonaliser_.run(batch);
  };
  executor_.run(memory_.stage().train,
                {&own_report()->loss_sum,
                 agree_on_step,
                 optimize,
                 orthogonalise,
                 optimize,
                 {},
                 &own_report()->balance,
                 &own_report()->reward},
                hooks_.observer);
  optimizer_.finish();
  state = after_step(job_.config, state, result.verdict);
  return result;
}

Trainer::Report Trainer::evaluate(const Dataset& dataset, std::int64_t first_sample, std::int64_t& terms,
                                  std::span<const float> references) {
  terms += begin_program(batches_.read(dataset, first_sample, 0, references), 1);
  Report total;
  executor_.run(
      memory_.stage().evaluate,
      {.loss_sum = &own_report()->loss_sum, .agree = [&] { total = agree(); }, .reward_sums = &own_report()->reward},
      hooks_.observer);
  return total;
}

bool Trainer::gives_finite_loss(const RunState& state) {
  // In fp16 a sound model may overflow on one batch.
  constexpr int tries = 3;
  std::int64_t terms = 0;
  for (int batch = 0; batch < tries; ++batch) {
    const std::int64_t before = terms;
    const std::int64_t first =
        std::max<std::int64_t>(state.samples_consumed + ((batch - 1) * job_.config.batch.global_size), 0);
    if (std::isfinite(evaluate(*job_.data.train, first, terms).loss_sum) && terms > before) return true;
  }
  return terms == 0;
}

std::optional<double> Trainer::validate() {
  const Dataset& dataset = *job_.data.validation;
  double loss_sum = 0;
  std::int64_t terms = 0;
  for (std::int64_t first = 0; first < dataset.samples(); first += job_.config.batch.global_size) {
    const Report total = evaluate(dataset, first, terms, validation_references_);
    if (total.stop > 0) return std::nullopt;
    loss_sum += total.loss_sum;
  }
  return loss_sum / static_cast<double>(terms);
}

std::optional<std::vector<float>> Trainer::score(const Dataset& dataset) {
  const Elements margins = batches_.margins();
  const std::int64_t rows = job_.config.batch.global_size;
  std::vector<float> scores(dataset.summary().pairs);
  std::vector<float> by_slot(margins.count);
  std::int64_t terms = 0;
  for (std::int64_t first = 0; first < dataset.samples(); first += rows) {
    device_.kernels().run(ZeroArgs{margins});
    if (evaluate(dataset, first, terms).stop > 0) return std::nullopt;
    // One rank has each margin, and the others a zero.
    if (reports_.size() > 1) communicator_.wait(communicator_.all_reduce(Team::world, margins));
    device_.download(margins.data, std::as_writable_bytes(std::span(by_slot)));
    for (std::int64_t row = 0; row < rows; ++row) {
      std::int64_t slot = row * job_.config.data.pairs_per_row();
      for (const PairPlace& pair : dataset.pairs(first + row)) scores[pair.number] = by_slot[slot++];
    }
  }
  return scores;
}

void Trainer::set_references(std::span<const float> train, std::span<const float> validation) {
  train_references_ = train;
  validation_references_ = validation;
}

}  // namespace zt
