#include "engine/training.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "checkpoint/export.hpp"
#include "checkpoint/finite.hpp"
#include "checkpoint/saver.hpp"
#include "config/lr_schedule.hpp"
#include "engine/fitting.hpp"
#include "engine/rank_devices.hpp"
#include "engine/references.hpp"
#include "engine/run_start.hpp"
#include "engine/step_trace.hpp"
#include "engine/trainer.hpp"
#include "plan/time/simulator.hpp"
#include "report/progress/reporter.hpp"
#include "support/clock.hpp"
#include "support/folders.hpp"
#include "support/log.hpp"
#include "support/text.hpp"
#include "support/wording.hpp"

namespace zt {
namespace {

ReporterOptions reporter_options(const Job& job, std::int64_t step) {
  const std::optional<Hardware> hardware = known_hardware(job);
  return {job.config.run.output_dir, step, job.last_step, hardware ? hardware->name : "",
          hardware ? simulate(job.plan, job.config, job.profile(), *hardware).seconds : 0};
}

/// Gives every rank what rank 0 has found.
bool as_on_rank_0(Session& session, bool found) { return session.broadcast(found ? "yes" : "no") == "yes"; }

/// One rank's steps, with their reports, validation and saves.
class TrainingLoop {
 public:
  TrainingLoop(const Job& job, Session& session, const TrainingOptions& options, const RunFolder& folder,
               RunStart start, std::optional<References> references, const RankDevices& devices)
      : job_(job),
        config_(job.config),
        session_(session),
        options_(options),
        folder_(folder),
        start_(std::move(start)),
        state_(start_.state),
        references_(std::move(references)),
        device_(*devices.device),
        communicator_(*devices.communicator),
        trainer_(
            job, session.rank(), device_, communicator_,
            {[this] { return requests(); }, [this](const Program& program, int index) { observe(program, index); }}),
        saved_(trainer_.memory().saved_pieces()) {}

  int run() {
    announce();
    if (!load()) {
      log_info("stopped before the first step; to start again, run the same command");
      return exit_stopped;
    }
    if (session_.rank() == 0) reporter_.emplace(reporter_options(job_, state_.step));
    restore_best();
    // A stop request may have cut this step's validation short.
    const bool reported = as_on_rank_0(session_, reporter_ && reporter_->validated(state_.step));
    const bool validated = reported && state_.validations.last_step == state_.step;
    const bool is_first = !folder_.resumes() || state_.step == 0;
    bool stopping = !validated && (is_first ? config_.run.eval_at_start : validation_is_due()) && !validate();
    device_.take_counts();
    last_step_end_ = last_save_ = Clock::now();
    while (!stopping && !has_ended()) {
      const bool counts_to_save = config_.checkpoint.every > 0 && (state_.step + 1) % config_.checkpoint.every == 0;
      if (state_.step + 1 < job_.last_step && (counts_to_save || share_of_save_interval() > 0.9)) saver_->prepare();
      const Requests asked = take_step();
      stopping = (asked.stop && state_.step < job_.last_step) || (validation_is_due() && !validate());
      saver_->poll();
      if (!stopping && !has_ended() && (counts_to_save || asked.save)) {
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
    if (!is_resumed_state()) {
      require_finite_loss();
      save(&Saver::save_and_wait);
    }
    session_.set_activity(RankPhase::finishing, state_.step);
    if (reporter_) {
      if (!stopping && state_.updates == 0)
        log_warning("every step was skipped, so the weights are still the first ones");
      if (!stopping && state_.step < job_.last_step) {
        log_info(fmt::format("the run ends early, at run.patience: {} brought no new best",
                             counted(state_.validations.since_best, "validation")));
      }
      if (!stopping) export_final(config_.run.output_dir, state_.step, export_options());
      reporter_->finish(stopping ? Ending::stopped : Ending::finished, step_of_best(config_.run.output_dir));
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

  void load_weights(const TensorSource* source) {
    session_.set_activity(RankPhase::loading, state_.step);
    trainer_.memory().load(source, start_.with_moments, config_.run.seed);
    // No rank may wait in a collective, which can time out, for one that is still reading.
    session_.barrier();
    session_.set_activity(RankPhase::connecting, state_.step);
    trainer_.share_weights();
  }

  /// Returns false if a stop request cut it short.
  bool load() {
    const std::optional<Checkpoint>& checkpoint = folder_.start();
    const bool scores_first = references_ && references_->need_first_model();
    std::optional<StartingWeights> model;
    if (job_.has_weights && (!checkpoint || scores_first)) model.emplace(job_.source, job_.model);
    if (!checkpoint || scores_first) load_weights(model ? &*model : nullptr);
    if (scores_first && !references_->complete(trainer_)) return false;
    if (checkpoint) load_weights(&*checkpoint);
    if (references_ && !references_->complete(trainer_)) return false;
    if (references_) references_->hand_to(trainer_);
    session_.set_activity(RankPhase::loading, state_.step);
    open_saver(model && !checkpoint ? &model->base() : nullptr);
    session_.barrier();
    return true;
  }

  /// Rank 0 has them all.
  [[nodiscard]] std::vector<std::shared_ptr<const Carried>> carried_files(const ModelFolder* folder) const {
    if (session_.rank() != 0) return {};
    const fs::path& run_dir = config_.run.output_dir;
    std::vector<std::shared_ptr<const Carried>> files;
    if (const std::optional<Checkpoint>& checkpoint = folder_.start()) {
      files.push_back(Carried::from(carried_file_name, run_dir, *checkpoint));
    } else if (folder != nullptr) {
      files.push_back(Carried::written(carried_file_name, run_dir,
                                       [&](const fs::path& path) { return folder->write_carried(path); }));
    }
    if (references_) {
      files.push_back(Carried::written(scores_file_name, run_dir, [&](const fs::path& path) {
        references_->write(path);
        return true;
      }));
    }
    std::erase(files, nullptr);
    return files;
  }

  /// `folder` is what the weights came from, unless that is a checkpoint or nothing.
  void open_saver(const ModelFolder* folder) {
    const std::optional<Checkpoint>& checkpoint = folder_.start();
    RunDescription& run = start_.description;
    const FileNames& names = job_.model.files;
    run.file_prefixes = names.usual_prefixes;
    if (names.usually_sliced) run.file_slices = names.slices;
    if (folder != nullptr || checkpoint) {
      run.file_prefixes = checkpoint ? checkpoint->run().file_prefixes : folder->prefixes();
      run.file_slices = checkpoint ? checkpoint->run().file_slices : folder->slices();
    }
    saver_ = std::make_unique<Saver>(SaverOptions{.run_dir = config_.run.output_dir,
                                                  .attempt = folder_.attempt(),
                                                  .rank = session_.rank(),
                                                  .world_size = session_.world_size(),
                                                  .keep = config_.checkpoint.keep,
                                                  .run = run,
                                                  .tensors = list_tensors(job_.profile().parameters),
                                                  .pieces = saved_.pieces,
                                                  .resumed = folder_.resumes() ? &*checkpoint : nullptr,
                                                  .carried = carried_files(folder),
                                                  .streams = config_.offload.optimizer != Tier::device});
  }

  [[nodiscard]] bool has_ended() const { return state_.step >= job_.last_step || is_out_of_patience(config_, state_); }
  [[nodiscard]] bool is_resumed_state() const { return folder_.resumes() && state_.step == start_.state.step; }
  [[nodiscard]] ExportOptions export_options() const {
    return {config_.precision.dtype, job_.model.files.transposed, job_.model.files.experts_transposed};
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
                      .allocations = result.counts.allocations,
                      .real_tokens = result.real_tokens};
    if (config_.dpo) {
      record.reward_margin = result.reward_margin;
      record.reward_accuracy = result.reward_accuracy;
    }
    if (config_.precision.dtype == DType::f16) record.loss_scale = result.loss_scale;
    if (job_.model.routed_layers > 0) {
      record.balance_loss = result.balance_loss;
      record.busiest_expert = result.busiest_expert;
    }
    if (const double peak = device_.peak_flops(config_.precision.dtype); peak > 0) {
      record.mfu = model_flops_per_step(job_.plan, job_.profile()) / (seconds * peak * session_.world_size());
    }
    if (reporter_) reporter_->step(record);
    log_detail(fmt::format("step {}: loss {:.6f}, {:.3f} s", step, record.loss, seconds));
    return result.requests;
  }

  [[nodiscard]] bool validation_is_due() const {
    const std::int64_t every = config_.run.eval_every;
    return state_.step == job_.last_step || (every > 0 && state_.step % every == 0);
  }

  /// Returns false if a stop request cut it short.
  bool validate() {
    if (!job_.data.validation) return true;
    const std::optional<double> loss = trainer_.validate();
    if (!loss) return false;
    if (reporter_) reporter_->validation(state_.step, *loss);
    if (!note_validation(state_.validations, state_.step, *loss) || !config_.checkpoint.keep_best) return true;
    // With its checkpoint first, best/ is never of a step that a resume goes back on, and can be written again.
    if (!is_resumed_state()) save(&Saver::save_and_wait);
    save_awaits_loss_ = false;
    write_best(state_.step);
    return true;
  }

  void write_best(std::int64_t step) {
    session_.set_activity(RankPhase::saving, state_.step);
    if (session_.rank() == 0) export_best(config_.run.output_dir, step, export_options());
    session_.barrier();
  }

  /// A kill may have come between the best checkpoint and its export, or checkpoint.keep_best may be new.
  void restore_best() {
    const fs::path& run_dir = config_.run.output_dir;
    const std::optional<std::int64_t> step = state_.validations.best_step;
    if (!config_.checkpoint.keep_best || !step) return;
    if (as_on_rank_0(session_, step_of_best(run_dir) == step)) return;
    if (as_on_rank_0(session_, is_present(checkpoint_folder(run_dir, *step)))) return write_best(*step);
    log_notice(
        fmt::format("the best model so far, of step {}, was not kept, so best/ is the best from here on", *step));
    state_.validations = {state_.validations.data};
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
  std::optional<References> references_;
  Device& device_;
  Communicator& communicator_;
  Trainer trainer_;
  SavedPieces saved_;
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
  RunFolder folder(config, starts_afresh(output_dir, session, options), peers_of(session));
  RunStart start = decide_start(job, folder, options.allowed_changes, options.command);

  const std::int64_t done = start.state.step;
  const bool gave_up = is_out_of_patience(config, start.state);
  const bool finished = (done >= job.last_step || gave_up) && session.rank() == 0 &&
                        final_is_current(output_dir, done, config.precision.dtype);
  if (as_on_rank_0(session, finished)) {
    if (finished) {
      log_info(
          fmt::format("{} is already finished, at step {}; its model is in final/. Raise {} to continue it, "
                      "or start anew with --fresh",
                      output_dir.string(), done, gave_up ? "run.patience" : "run.steps"));
    }
    return exit_finished;
  }

  // Whatever can still refuse the job comes before the folder changes.
  std::optional<References> references;
  if (config.dpo) references.emplace(job, folder.start() ? &*folder.start() : nullptr, folder.resumes());
  if (const std::optional<std::int64_t> free_bytes = devices.device->free_bytes())
    options.check_free_memory(*free_bytes);
  session.barrier();

  folder.begin(start.description, options.job_names);
  log_to_file(output_dir / "logs" / fmt::format("rank-{}.log", session.rank()), session.rank() == 0);
  TrainingLoop loop(job, session, options, folder, std::move(start), std::move(references), devices);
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
