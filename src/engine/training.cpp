#include "engine/training.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "checkpoint/export.hpp"
#include "checkpoint/finite.hpp"
#include "checkpoint/model_folder.hpp"
#include "checkpoint/saver.hpp"
#include "config/lr_schedule.hpp"
#include "engine/rank_devices.hpp"
#include "engine/run_start.hpp"
#include "engine/step_trace.hpp"
#include "engine/trainer.hpp"
#include "models/models.hpp"
#include "report/progress/reporter.hpp"
#include "support/clock.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

/// The arithmetic that a step needs, without what recomputation repeats.
double model_flops_per_step(const Job& job) {
  double flops = 0;
  for (const UnitProfile& unit : job.profile().units) {
    const double run = unit.phases[Phase::forward].flops + unit.phases[Phase::backward].flops +
                       unit.phases[Phase::backward_weights].flops;
    flops += std::min(run, 3 * unit.phases[Phase::evaluate].flops);
  }
  return flops * job.plan.micro_batches * job.plan.mesh.stage_ranks();
}

/// One rank's steps, with their reports, validation and saves.
class TrainingLoop {
 public:
  TrainingLoop(const Job& job, Session& session, const TrainingOptions& options, const RunFolder& folder,
               RunStart start, const RankDevices& devices)
      : job_(job),
        config_(job.config),
        session_(session),
        options_(options),
        folder_(folder),
        start_(std::move(start)),
        state_(start_.state),
        device_(*devices.device),
        communicator_(*devices.communicator),
        trainer_(
            job, session.rank(), device_, communicator_,
            {[this] { return requests(); }, [this](const Program& program, int index) { observe(program, index); }}),
        saved_(trainer_.memory().saved_pieces()) {}

  int run() {
    announce();
    load();
    if (session_.rank() == 0) reporter_.emplace(ReporterOptions{config_.run.output_dir, state_.step, job_.last_step});
    // A stop request may have cut this step's validation short.
    const bool validated = session_.broadcast(reporter_ && reporter_->validated(state_.step) ? "yes" : "no") == "yes";
    bool stopping = folder_.resumes() && !validated && !validate_if_due();
    device_.take_counts();
    last_step_end_ = last_save_ = Clock::now();
    while (!stopping && state_.step < job_.last_step) {
      const bool counts_to_save = config_.checkpoint.every > 0 && (state_.step + 1) % config_.checkpoint.every == 0;
      if (state_.step + 1 < job_.last_step && (counts_to_save || share_of_save_interval() > 0.9)) saver_->prepare();
      const Requests asked = take_step();
      stopping = (asked.stop && state_.step < job_.last_step) || !validate_if_due();
      saver_->poll();
      if (!stopping && state_.step < job_.last_step && (counts_to_save || asked.save)) {
        if (save_awaits_loss_) require_finite_loss();
        save(&Saver::save);
        // A rank may have written before it went on, and none may wait for its disk in a collective.
        if (config_.offload.optimizer != Tier::device ||
            !std::ranges::all_of(job_.profile().parameters, &Parameter::trainable))
          session_.barrier();
        save_awaits_loss_ = true;
      }
    }
    finish_trace();
    if (!folder_.resumes() || state_.step > start_.state.step) {
      require_finite_loss();
      save(&Saver::save_and_wait);
    }
    session_.set_activity(RankPhase::finishing, state_.step);
    if (reporter_) {
      if (!stopping && state_.updates == 0)
        log_warning("every step was skipped, so the weights are still the first ones");
      if (!stopping)
        export_final(config_.run.output_dir, state_.step,
                     {config_.precision.dtype, stores_transposed(job_.model.config_json),
                      stores_experts_transposed(job_.model.config_json)});
      reporter_->finish(stopping ? Ending::stopped : Ending::finished);
    }
    return stopping ? exit_stopped : exit_finished;
  }

 private:
  void announce() const {
    const ParameterCount count = count_parameters(job_.model.parameters);
    const BatchConfig& batch = config_.batch;
    log_info(fmt::format(
        "{} with {} parameters{} in {}, on {} x {}", job_.model.type, format_count(static_cast<double>(count.all)),
        count.trainable == count.all ? ""
                                     : fmt::format(" ({} trained)", format_count(static_cast<double>(count.trainable))),
        describe_formats(config_), session_.world_size(), device_.name()));
    const int stages = job_.plan.mesh.stages();
    log_info(fmt::format("{}{}{}{}; {} steps of {} rows ({} x {} x {} replicas) of {} tokens", describe_zero(config_),
                         describe_parallel(config_), stages == 1 ? "" : fmt::format(", {} stages", stages),
                         describe_offload(config_), job_.last_step, batch.global_size, batch.micro_size,
                         batch.accumulation_steps, job_.plan.mesh.data_ranks(), config_.data.sequence_length));
    for (const std::string& notice : job_.notices) log_notice(notice);
    for (const std::string& notice : start_.notices) log_notice(notice);
    if (folder_.start()) {
      log_info(fmt::format("{} from step {} in {}", folder_.resumes() ? "resuming" : "starting", state_.step,
                           folder_.start()->folder().string()));
    }
  }

  void load() {
    session_.set_activity(RankPhase::loading, state_.step);
    std::optional<ModelFolder> model_folder;
    const TensorSource* source = nullptr;
    if (folder_.start()) {
      source = &*folder_.start();
    } else if (!job_.model_folder.empty()) {
      source = &model_folder.emplace(job_.model_folder, job_.model.files);
    }
    trainer_.memory().load(source, start_.with_moments, config_.run.seed);
    RunDescription& run = start_.description;
    const FileNames& names = job_.model.files;
    run.file_prefixes = names.usual_prefixes;
    if (names.usually_sliced) run.file_slices = names.slices;
    if (source != nullptr) {
      const fs::path& run_dir = config_.run.output_dir;
      run.file_prefixes = model_folder ? model_folder->prefixes() : folder_.start()->run().file_prefixes;
      run.file_slices = model_folder ? model_folder->slices() : folder_.start()->run().file_slices;
      if (session_.rank() == 0)
        carried_ = model_folder ? Carried::from(*model_folder, run_dir) : Carried::from(*folder_.start(), run_dir);
    }
    saver_ = std::make_unique<Saver>(SaverOptions{.run_dir = config_.run.output_dir,
                                                  .attempt = folder_.attempt(),
                                                  .rank = session_.rank(),
                                                  .world_size = session_.world_size(),
                                                  .keep = config_.checkpoint.keep,
                                                  .run = start_.description,
                                                  .tensors = list_tensors(job_.profile().parameters),
                                                  .pieces = saved_.pieces,
                                                  .resumed = folder_.resumes() ? &*folder_.start() : nullptr,
                                                  .carried = carried_.get(),
                                                  .streams = config_.offload.optimizer != Tier::device});
    // No rank may wait in a collective, which can time out, for one that is still reading.
    session_.barrier();
    session_.set_activity(RankPhase::connecting, state_.step);
    trainer_.share_weights();
  }

  [[nodiscard]] double share_of_save_interval() const {
    const double minutes = config_.checkpoint.every_minutes;
    return minutes > 0 ? seconds_since(last_save_) / (minutes * 60) : 0;
  }

  [[nodiscard]] Requests requests() const {
    return {.stop = session_.stop_requested(), .save = share_of_save_interval() >= 1};
  }

  void observe(const Program& program, int index) {
    const bool training = &program == &trainer_.memory().stage().train;
    session_.set_activity(training ? RankPhase::training : RankPhase::validating, state_.step + (training ? 1 : 0),
                          index);
    if (trace_ && training) trace_->observe(program, index);
  }

  void finish_trace() {
    if (!trace_) return;
    session_.set_activity(RankPhase::saving, state_.step);
    trace_->write(session_, options_.trace);
    trace_.reset();
    session_.barrier();
  }

  Requests take_step() {
    // The first step warms up, and is traced only if it is the only one.
    constexpr std::int64_t traced_steps = 3;
    const std::int64_t first_traced = std::min(start_.state.step + 2, job_.last_step);
    const std::int64_t step = state_.step + 1;
    if (!options_.trace.empty() && step == first_traced)
      trace_.emplace(trainer_.memory().stage(), job_.profile(), device_);
    if (step == first_traced + traced_steps) finish_trace();

    const double lr = learning_rate(config_, step, start_.description.schedule_steps);
    const StepResult result = trainer_.step(state_, lr);
    // A step without a finite loss makes no update, so these were the weights that were saved last.
    if (std::isfinite(result.verdict.loss) && std::exchange(save_awaits_loss_, false)) saver_->confirm();
    const double seconds = seconds_since(last_step_end_);
    last_step_end_ = Clock::now();
    const std::int64_t tokens = config_.batch.global_size * config_.data.sequence_length;
    StepRecord record{.step = step,
                      .loss = result.verdict.loss,
                      .grad_norm = result.verdict.grad_norm,
                      .lr = lr,
                      .tokens = tokens,
                      .step_seconds = seconds,
                      .tokens_per_second = static_cast<double>(tokens) / seconds,
                      .peak_tensor_bytes = result.counts.peak_bytes,
                      .peak_rss_bytes = result.peak_rss_bytes,
                      .skipped = result.verdict.skipped,
                      .without_labels = result.verdict.without_labels,
                      .allocations = result.counts.allocations};
    if (config_.precision.dtype == DType::f16) record.loss_scale = result.loss_scale;
    if (job_.model.routed_layers > 0) {
      record.balance_loss = result.balance_loss;
      record.busiest_expert = result.busiest_expert;
    }
    if (const double peak = device_.peak_flops(config_.precision.dtype); peak > 0) {
      record.mfu = model_flops_per_step(job_) / (seconds * peak * session_.world_size());
    }
    if (reporter_) reporter_->step(record);
    log_detail(fmt::format("step {}: loss {:.6f}, {:.3f} s", step, record.loss, seconds));
    return result.requests;
  }

  /// Returns false if a stop request cut it short.
  bool validate_if_due() {
    const std::int64_t every = config_.run.eval_every;
    if (!job_.data.validation || (state_.step != job_.last_step && (every == 0 || state_.step % every != 0)))
      return true;
    const std::optional<double> loss = trainer_.validate();
    if (loss && reporter_) reporter_->validation(state_.step, *loss);
    return loss.has_value();
  }

  /// For a state that no next step will put to the test before it is saved.
  void require_finite_loss() {
    if (trainer_.gives_finite_loss(state_)) return;
    throw RunError("after step {} the loss is not finite, so the run has diverged, and this state is not saved; {}",
                   state_.step, advice_on_divergence);
  }

  void save(void (Saver::*how)(const RunState&, const FillPiece&)) {
    session_.set_activity(RankPhase::saving, state_.step);
    (*saver_.*how)(state_, [this](std::size_t piece, Range within, Elements into) {
      trainer_.memory().read(saved_.memory[piece].slice(within), into.data);
    });
    last_save_ = Clock::now();
  }

  const Job& job_;
  const Config& config_;
  Session& session_;
  const TrainingOptions& options_;
  const RunFolder& folder_;
  RunStart start_;
  RunState state_;
  Device& device_;
  Communicator& communicator_;
  Trainer trainer_;
  SavedPieces saved_;
  std::unique_ptr<Carried> carried_;
  std::unique_ptr<Saver> saver_;
  bool save_awaits_loss_ = false;
  std::optional<Reporter> reporter_;  ///< On rank 0.
  std::optional<StepTrace> trace_;
  Clock::time_point last_step_end_;
  Clock::time_point last_save_;
};

Facts flags_to_share(const TrainingOptions& options) {
  const std::set<std::string> allowed(options.allowed_changes.begin(), options.allowed_changes.end());
  return {{"--fresh", options.fresh ? "--fresh" : "no --fresh"},
          {"--trace", options.trace.empty() ? "no --trace" : "--trace"},
          {"--allow-change", fmt::format("{}", fmt::join(allowed, " "))}};
}

/// --fresh holds until this job has carried it out, however often the job is started before that.
bool starts_afresh(const fs::path& folder, Session& session, const TrainingOptions& options) {
  if (!options.fresh || session.environment().restart_count == 0) return options.fresh;
  const bool begun = was_begun_by(folder, options.restarted_as);
  return std::ranges::count(session.gather_all(begun ? "begun" : ""), "begun") == 0;
}

}  // namespace

int train(const Job& job, Session& session, const TrainingOptions& options) {
  const Config& config = job.config;
  const fs::path& output_dir = config.run.output_dir;
  compare_ranks(job, session, flags_to_share(options));
  const RankDevices devices = open_rank_devices(job, session);
  RunFolder folder(
      config, starts_afresh(output_dir, session, options),
      {session.rank(), session.world_size(), [&](const std::string& own) { return session.gather_all(own); }});
  RunStart start = decide_start(job, folder, options.allowed_changes, options.command);

  const std::int64_t done = start.state.step;
  const bool finished =
      done >= job.last_step && session.rank() == 0 && final_is_current(output_dir, done, config.precision.dtype);
  if (session.broadcast(finished ? "yes" : "no") == "yes") {
    if (finished) {
      log_info(
          fmt::format("{} is already finished, at step {}; its model is in final/. Raise run.steps to continue it, "
                      "or start anew with --fresh",
                      output_dir.string(), done));
    }
    return exit_finished;
  }

  // Whatever can still refuse the job comes before the folder changes.
  if (const std::optional<std::int64_t> free_bytes = devices.device->free_bytes())
    options.check_free_memory(*free_bytes);
  session.barrier();

  folder.begin(start.description, options.job_names);
  log_to_file(output_dir / "logs" / fmt::format("rank-{}.log", session.rank()), session.rank() == 0);
  TrainingLoop loop(job, session, options, folder, std::move(start), devices);
  try {
    return loop.run();
  } catch (const InputError& error) {
    // Steps have begun, so bad data found now is a failure of the run. The loop's buffers outlive the failure,
    // because transfers may still touch them.
    session.fail(RunError("{}", error.what()));
  } catch (const std::exception& error) {
    session.fail(error);
  }
}

}  // namespace zt
