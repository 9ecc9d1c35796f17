#include "engine/run_start.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "config/lr_schedule.hpp"
#include "data/chat/format.hpp"
#include "engine/verdict.hpp"
#include "support/json.hpp"

namespace zt {
namespace {

std::string base_fingerprint(const Job& job) {
  return job.config.lora && job.has_weights ? StartingWeights(job.source, job.model).base().fingerprint() : "";
}

RunDescription describe_run(const Job& job, std::int64_t schedule_steps) {
  Config resolved = job.config;
  resolved.lr_schedule.total_steps = schedule_steps;
  std::string tokenizer = job.config.data.tokenizer;
  if (tokenizer.empty()) tokenizer = job.source.folder.empty() ? "bytes" : job.source.tokenizer.string();
  RunDescription run{.config_toml = to_toml(resolved),
                     .model_config = job.model.config_json,
                     .data_fingerprint = job.data.train->fingerprint(),
                     .schedule_steps = schedule_steps,
                     .dtype = job.config.precision.dtype,
                     .lora = job.config.lora,
                     .model_from = job.source.base_name,
                     .model_folder = job.source.folder.string(),
                     .tokenizer = tokenizer};
  run.chat_template =
      data::template_to_export(job.config.data, job.source.tokenizer, job.data.used_alpaca_prompt, job.data.end_tokens);
  if (job.config.model.keys.contains("eos_token_id"))
    run.end_tokens.assign(job.model.eos_ids.begin(), job.model.eos_ids.end());
  run.end_tokens.insert(run.end_tokens.end(), job.data.end_tokens.begin(), job.data.end_tokens.end());
  if (job.config.data.new_tokens.empty()) return run;
  const Tokenizer grown = open_tokenizer(job.config.data, job.source.tokenizer);
  for (const std::string& token : job.config.data.new_tokens) {
    const Token id = grown.added_token(token).value_or(0);
    run.new_tokens.push_back({token, id, grown.is_special(id)});
  }
  return run;
}

/// A line for each key of the model's config.json that is no longer as the checkpoint has it.
std::string model_file_changes(const Job& job, const RunDescription& saved) {
  if (job.source.folder.empty()) return "";
  const Json before = parse_json(saved.model_config, "the checkpoint's model_config");
  const Json now = parse_json(job.model.config_json, "the model's config");
  std::set<std::string> keys;
  for (const Json* side : {&before, &now}) {
    for (const auto& item : side->items()) keys.insert(item.key());
  }
  for (const char* note :
       {"_name_or_path", "dtype", "torch_dtype", "transformers_version", "transformers_weights", "use_cache"})
    keys.erase(note);
  std::string lines;
  for (const std::string& key : keys) {
    const auto shown = [&](const Json& side) { return side.contains(key) ? format_json(side.at(key)) : "nothing"; };
    if (shown(before) == shown(now) || (before.contains(key) && now.contains(key) && before[key] == now[key])) continue;
    lines += fmt::format("{}: for {} it has {}, but the saved run has {}\n",
                         (job.source.folder / "config.json").string(), key, shown(now), shown(before));
  }
  return lines;
}

void refuse_changes(const Job& job, const RunDescription& run, const Config& saved, bool same_data,
                    const std::vector<std::string>& allowed) {
  const std::vector<Change> changes = resume_conflicts(saved, job.config, allowed);
  // A changed or allowed key of a table explains other content; without one, the files themselves have changed.
  const auto is_explained = [&](const std::string& table) {
    const auto in_table = [&](const std::string& key) { return key == table || key.starts_with(table + "."); };
    return std::ranges::any_of(allowed, in_table) || std::ranges::any_of(changes, in_table, &Change::key);
  };
  const bool content_changed = !same_data && !is_explained("data");
  std::string lines = is_explained("model") ? "" : model_file_changes(job, run);
  if (changes.empty() && !content_changed && lines.empty()) return;

  std::string flags = lines.empty() ? "" : " --allow-change model.from";
  for (const Change& change : changes) {
    lines += fmt::format("{}: {} is {}, but in the saved run it is {}\n", job.config.origin(change.key), change.key,
                         change.now, change.saved);
    flags += " --allow-change " + change.key;
  }
  if (content_changed) {
    lines += fmt::format("{}: the content of data.train is not what the saved run was trained on\n",
                         job.config.origin("data.train"));
    // Every config that has been saved since those faults were corrected has this key.
    if (job.data.has_text && !saved.is_set("data.special_tokens")) {
      lines +=
          "an earlier zerotrain saved that run, so if the files are the same, a corrected fault has changed their "
          "tokens "
          "or labels; `zerotrain data` shows them as they are now, and a run that is continued reads them from their "
          "beginning\n";
    }
    flags += " --allow-change data.train";
  }
  throw InputError(
      "{}{} holds another run; choose a new run.output_dir, move that run aside with --fresh, or continue it with{}",
      lines, job.config.run.output_dir.string(), flags);
}

/// A branch with other settings is a new run, whose schedule spans its own length.
bool keeps_schedule(const Job& job, const Config& saved, bool resumes) {
  return resumes || resume_conflicts(saved, job.config).empty();
}

/// All that decides which labels a validation scores.
std::string validation_data_of(const Job& job) {
  const Dataset* const data = job.data.validation.get();
  if (data == nullptr) return "";
  return fmt::format("{}, {} x {}", data->fingerprint(), data->samples(), job.config.data.sequence_length);
}

}  // namespace

void check_start(const Job& job, const Checkpoint& checkpoint, bool resumes) {
  Problems problems;
  checkpoint.check(job.profile().parameters, problems);
  if (!resumes && checkpoint.state().step >= job.last_step) {
    problems.add(job.config.origin("checkpoint.from"),
                 fmt::format("checkpoint.from is at step {}, and this run ends at step {}; raise run.steps, or start "
                             "from an export of it with model.from",
                             checkpoint.state().step, job.last_step));
  }
  problems.raise_if_any();
}

std::vector<std::string> changes_of_meaning(const Job& job, const Checkpoint& checkpoint) {
  const Config& config = job.config;
  const Config saved = load_saved_config(checkpoint.run().config_toml, checkpoint.folder().string());
  std::vector<std::string> notices;
  if (saved.data.new_tokens != config.data.new_tokens) {
    notices.push_back(fmt::format("model.new_tokens is {}, and the checkpoint's rows were trained as {}",
                                  config.data.new_tokens, saved.data.new_tokens));
  }
  if (!config.lora || !saved.lora) return notices;
  if (config.lora->alpha != saved.lora->alpha) {
    notices.push_back(
        fmt::format("lora.alpha is {}, and the checkpoint's is {}, so its factors' effect changes at once",
                    config.lora->alpha, saved.lora->alpha));
  }
  const std::string& trained_on = checkpoint.run().base_fingerprint;
  if (!trained_on.empty() && job.has_weights && trained_on != base_fingerprint(job)) {
    notices.push_back(
        fmt::format("the weights in {} are not those that the checkpoint's factors are trained on, so adapter/ on them "
                    "is another model; serve final/, or put the first base back",
                    job.source.folder.string()));
  } else if (saved.lora->base_dtype == BaseDType::nf4 && config.lora->base_dtype != BaseDType::nf4) {
    notices.emplace_back(
        "the checkpoint's base is in NF4 and keeps those values; serve final/, or adapter/ on the base in NF4");
  }
  return notices;
}

void check_schedule(const Job& job, const Checkpoint& checkpoint, const std::string& command) {
  const Config& config = job.config;
  const Config saved = load_saved_config(checkpoint.run().config_toml, checkpoint.folder().string());
  const LrScheduleConfig& schedule = config.lr_schedule;
  const std::int64_t end = schedule.total_steps.value_or(checkpoint.run().schedule_steps);
  const bool as_asked =
      schedule.total_steps && saved.run.steps == config.run.steps && saved.run.epochs == config.run.epochs;
  if (as_asked || job.last_step <= std::max(end, checkpoint.state().step)) return;
  if (schedule.type == LrScheduleType::constant || schedule.min_lr > 0) return;
  throw InputError(
      "{}: the saved run's learning rate reaches 0 at step {}, so the steps from there to {} would train nothing; "
      "stretch its schedule over the new length with:\n  {} --set lr_schedule.total_steps={} --allow-change "
      "lr_schedule.total_steps",
      config.origin(config.run.steps ? "run.steps" : "run.epochs"), end, job.last_step, command, job.last_step);
}

Rates decide_rates(const Job& job, const Checkpoint* checkpoint, bool resumes) {
  const Config& config = job.config;
  const LrScheduleConfig& schedule = config.lr_schedule;
  Rates rates{schedule.total_steps.value_or(job.last_step)};
  if (checkpoint != nullptr) {
    const Config saved = load_saved_config(checkpoint->run().config_toml, checkpoint->folder().string());
    const std::int64_t step = checkpoint->state().step;
    if (keeps_schedule(job, saved, resumes)) {
      rates.schedule_steps = schedule.total_steps.value_or(checkpoint->run().schedule_steps);
    } else if (const double rate = learning_rate(config, step + 1, rates.schedule_steps);
               step > 0 && !config.is_set("lr_schedule.start_step") && rate < config.optimizer.lr) {
      rates.notices.push_back(
          fmt::format("the schedule counts from step 0, so step {} starts at a rate of {:.3g}, and not at optimizer.lr "
                      "= {}; to begin the schedule at the checkpoint, set lr_schedule.start_step = {}",
                      step + 1, rate, config.optimizer.lr, step));
    }
  }
  if (rates.schedule_steps < job.last_step && schedule.type != LrScheduleType::constant) {
    rates.notices.push_back(
        fmt::format("the learning rate reaches lr_schedule.min_lr at step {} and stays there until step {}; to stretch "
                    "the schedule, set lr_schedule.total_steps = {}{}",
                    rates.schedule_steps, job.last_step, job.last_step,
                    resumes ? ", and pass --allow-change lr_schedule.total_steps" : ""));
  }
  return rates;
}

RunStart decide_start(const Job& job, const RunFolder& folder, const std::vector<std::string>& allowed_changes,
                      const std::string& command) {
  const Config& config = job.config;
  RunStart start{.state = {.loss_scale = first_loss_scale(config.precision)}};
  if (const std::optional<Checkpoint>& checkpoint = folder.start()) {
    const Config saved = load_saved_config(checkpoint->run().config_toml, checkpoint->folder().string());
    const bool same_data = checkpoint->run().data_fingerprint == job.data.train->fingerprint();
    if (folder.resumes()) refuse_changes(job, checkpoint->run(), saved, same_data, allowed_changes);
    check_start(job, *checkpoint, folder.resumes());
    start.notices = changes_of_meaning(job, *checkpoint);

    const double fresh_scale = start.state.loss_scale;
    start.state = checkpoint->state();
    if (saved.precision.dtype != config.precision.dtype) {
      start.state.loss_scale = fresh_scale;
      start.state.steps_since_scale_change = 0;
    }
    if (saved.optimizer.type != config.optimizer.type) {
      start.with_moments = false;
      start.state.updates = 0;
      start.notices.emplace_back("optimizer.type differs from the checkpoint's, so the optimizer's state starts anew");
    }
    if (!same_data) {
      start.state.samples_consumed = 0;
      start.notices.emplace_back("the data differs from the checkpoint's, so it is read from its beginning");
    }
    if (keeps_schedule(job, saved, folder.resumes())) check_schedule(job, *checkpoint, command);
  }
  Validations& validations = start.state.validations;
  if (!folder.resumes() || validations.data != validation_data_of(job)) {
    if (folder.resumes() && validations.best_step && (config.checkpoint.keep_best || config.run.patience > 0))
      start.notices.emplace_back("the validation data has changed, so the search for the best model starts anew");
    validations = {validation_data_of(job)};
  }
  const Rates rates = decide_rates(job, folder.start() ? &*folder.start() : nullptr, folder.resumes());
  start.notices.insert(start.notices.end(), rates.notices.begin(), rates.notices.end());
  start.description = describe_run(job, rates.schedule_steps);
  start.description.base_fingerprint = folder.start() ? folder.start()->run().base_fingerprint : base_fingerprint(job);
  return start;
}

}  // namespace zt
