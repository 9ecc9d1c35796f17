#include "engine/evaluation.hpp"

#include <algorithm>

#include "engine/rank_devices.hpp"
#include "engine/references.hpp"
#include "support/log.hpp"

namespace zt {
namespace {

/// A folder's config.json says all about it, and an adapter's base is as the job's keys make it.
void put_in_place(const TrainedModel& model, Config& config) {
  if (model.checkpoint) return adopt_model(config, *model.checkpoint);
  std::error_code ignored;
  if (model.from == config.model.from || fs::equivalent(model.from, config.model.from, ignored)) return;
  const bool is_adapter = !locate_source(model.from, Fetch::small_files).adapter.empty();
  const BaseDType base_dtype = config.lora ? config.lora->base_dtype : BaseDType::dtype;
  if (!is_adapter) config.model.keys.clear();
  if (config.data.tokenizer.empty()) config.data.new_tokens.clear();  // Its own tokenizer has those that it knows.
  config.model = {.from = model.from, .keys = config.model.keys};
  config.lora = is_adapter ? std::optional(LoraConfig{.base_dtype = base_dtype}) : std::nullopt;
  std::erase_if(config.origins, [](const auto& origin) { return origin.first.starts_with("lora."); });
  config.origins["model.from"] = "eval";
}

Job for_evaluation(JobRequest request, const std::function<void(Config&)>& amend) {
  request.amend = [&](Config& config) {
    if (!config.data.validates())
      throw InputError("{}: it has nothing to score; add data.validation or data.validation_split", config.file);
    config.offload.optimizer = config.offload.activations = Tier::device;
    amend(config);
  };
  Job job = prepare_job(request);
  for (Parameter& parameter : job.compiled.profile.parameters) parameter.trainable = false;
  job.plan = make_evaluation_plan(job.config, job.profile(), job.plan.mesh.world_size());
  job.data.train_once.reset();
  return job;
}

/// Calls use(trainer) with the checkpoint's weights loaded, or else the job's own.
auto with_loaded(const Job& job, const Checkpoint* checkpoint, Session& session, const RankDevices& devices,
                 const auto& use) {
  const auto observe = [&](const Program& /*program*/, int index) {
    session.set_activity(RankPhase::validating, 0, index);
  };
  Trainer trainer(job, session.rank(), *devices.device, *devices.communicator,
                  {[&] { return Requests{.stop = session.stop_requested()}; }, observe});
  try {
    session.set_activity(RankPhase::loading);
    std::optional<StartingWeights> own;
    const TensorSource* source = checkpoint;
    if (source == nullptr && job.has_weights) source = &own.emplace(job.source, job.model);
    trainer.memory().load(source, false, job.config.run.seed);
    session.barrier();
    trainer.share_weights();
    return use(trainer);
  } catch (const std::exception& error) {
    // Transfers may still touch the trainer's buffers.
    session.fail(error);
  }
}

const Checkpoint* checked(const std::optional<Checkpoint>& checkpoint, const Job& job) {
  if (!checkpoint) return nullptr;
  Problems problems;
  checkpoint->check(job.profile().parameters, problems);
  problems.raise_if_any();
  return &*checkpoint;
}

}  // namespace

Job prepare_evaluation(JobRequest request, const TrainedModel& model) {
  return for_evaluation(std::move(request), [&](Config& config) { put_in_place(model, config); });
}

std::optional<double> evaluate(const JobRequest& request, const TrainedModel& model, Session& session) {
  Job job = prepare_evaluation(request, model);
  for (const std::string& notice : job.data.notices) log_notice(notice);
  compare_ranks(job, session);
  const Checkpoint* const weights = checked(model.checkpoint, job);
  if (!job.config.dpo) {
    return with_loaded(job, weights, session, open_rank_devices(job, session),
                       [](Trainer& trainer) { return trainer.validate(); });
  }

  // The job's own start is the reference, and is scored first.
  Job first = for_evaluation(request, [](Config& /*config*/) {});
  if (first.data.validation->summary().pairs_key != job.data.validation->summary().pairs_key) {
    throw InputError(
        "{}: the model and the job's starting model have other tokenizers; set data.tokenizer to one for both",
        job.config.file);
  }
  std::optional<Checkpoint> branch;
  if (!first.config.checkpoint.from.empty()) {
    branch = open_checkpoint(first.config.checkpoint.from, peers_of(session));
  }
  for (const Axes team : first.plan.teams) {
    if (std::ranges::count(job.plan.teams, team) == 0) job.plan.teams.push_back(team);
  }
  first.plan.teams = job.plan.teams;
  const Checkpoint* const branch_weights = checked(branch, first);
  References references(first, branch_weights, false);
  const RankDevices devices = open_rank_devices(job, session);
  const Checkpoint* const start = references.need_first_model() ? nullptr : branch_weights;
  if (!with_loaded(first, start, session, devices, [&](Trainer& trainer) { return references.complete(trainer); }))
    return std::nullopt;
  return with_loaded(job, weights, session, devices, [&](Trainer& trainer) {
    references.hand_to(trainer);
    return trainer.validate();
  });
}

}  // namespace zt
