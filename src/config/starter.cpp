#include "config/starter.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "config/commented_toml.hpp"
#include "support/numbers.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

struct Preset {
  std::string_view name;
  std::int64_t hidden_size;
  std::int64_t intermediate_size;
  std::int64_t layers;
  std::int64_t heads;
  std::int64_t kv_heads;
  double lr;
};

constexpr auto presets = std::to_array<Preset>({
    {"tiny", 96, 256, 3, 4, 2, 3e-3},
    {"small", 256, 768, 6, 4, 2, 1e-3},
    {"medium", 768, 2048, 12, 12, 4, 6e-4},
    {"large", 2048, 8192, 16, 32, 8, 3e-4},
});

const Preset& preset_of(const Starter& starter) { return *std::ranges::find(presets, starter.preset, &Preset::name); }

/// At least 1.
std::int64_t power_of_two_within(double limit) {
  return static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(std::clamp(limit, 1.0, 0x1p40))));
}

/// How many tokens the run should see.
double tokens_to_train_on(const Starter& starter) {
  constexpr double tokens_per_parameter = 20;
  constexpr double most_epochs_from_scratch = 20;
  constexpr double fine_tuning_epochs = 3;
  // Two minutes of a modest core, at 6 operations for each parameter and token.
  constexpr double tokens_by_parameters_per_core = 120 * 15e9 / 6;
  const auto epoch = static_cast<double>(starter.samples * starter.sequence_length);
  const auto parameters = static_cast<double>(starter.parameters);
  const double wanted = starter.model.empty()
                            ? std::min(tokens_per_parameter * parameters, most_epochs_from_scratch * epoch)
                            : fine_tuning_epochs * epoch;
  return starter.cuda ? wanted : std::min(wanted, tokens_by_parameters_per_core * starter.cores / parameters);
}

double learning_rate_of(const Starter& starter) {
  constexpr std::int64_t large_model = 1'000'000'000;
  if (starter.model.empty()) return preset_of(starter).lr;
  if (starter.pairs) return starter.has_lora() ? 1e-5 : 1e-6;
  if (starter.has_lora()) return 2e-4;
  return starter.parameters < large_model ? 5e-5 : 1e-5;
}

struct Lines {
  std::vector<TomlLine> all;

  void text(std::string key, std::string_view value, std::string comment = {}) {
    all.push_back({std::move(key), Datum::of_text(value), std::move(comment)});
  }
  void whole(std::string key, std::int64_t value, std::string comment = {}) {
    all.push_back({std::move(key), Datum::of_integer(value), std::move(comment)});
  }
};

void add_model(Lines& lines, const Starter& starter) {
  if (!starter.model.empty()) {
    lines.text("model.from", starter.model);
    return;
  }
  const Preset& preset = preset_of(starter);
  lines.text("model.type", "llama", "a random start; the keys are config.json's");
  lines.whole("model.vocab_size", starter.vocab_size);
  lines.whole("model.hidden_size", preset.hidden_size);
  lines.whole("model.intermediate_size", preset.intermediate_size);
  lines.whole("model.num_hidden_layers", preset.layers);
  lines.whole("model.num_attention_heads", preset.heads);
  lines.whole("model.num_key_value_heads", preset.kv_heads);
  lines.all.push_back({"model.tie_word_embeddings", Datum::of_boolean(true)});
  if (starter.bos_id) lines.whole("model.bos_token_id", *starter.bos_id);
  if (starter.eos_id) lines.whole("model.eos_token_id", *starter.eos_id);
}

void add_data(Lines& lines, const Starter& starter) {
  lines.all.push_back({"data.train", Datum::of_texts(starter.train)});
  if (!starter.validation.empty()) lines.all.push_back({"data.validation", Datum::of_texts(starter.validation)});
  if (starter.validation_split > 0)
    lines.all.push_back(
        {"data.validation_split", Datum::of_number(starter.validation_split), "this share is held out"});
  Datum columns = Datum::of_table();
  for (const auto& [ours, theirs] : starter.columns) columns.put(ours, Datum::of_text(theirs));
  if (!starter.columns.empty()) lines.all.push_back({"data.columns", columns, "our field = the file's"});
  if (!starter.tokenizer.empty()) lines.text("data.tokenizer", starter.tokenizer);
  lines.whole("data.sequence_length", starter.sequence_length, "tokens in a row");
  lines.whole("batch.global_size", starter.global_size, "rows in a step, on all ranks");
  // Left out where it is implied, so that the file also suits more ranks.
  if (starter.micro_size * (starter.ranks / starter.ranks_per_replica) < starter.global_size) {
    lines.whole("batch.micro_size", starter.micro_size, "rows at once; fewer need less memory");
  }
}

void add_optimizer(Lines& lines, const Starter& starter) {
  constexpr std::int64_t most_warmup_steps = 2000;
  const double lr = learning_rate_of(starter);
  lines.all.push_back({"optimizer.lr", Datum::of_number(lr), "AdamW's"});
  lines.text("lr_schedule.type", "cosine");
  lines.whole("lr_schedule.warmup_steps", std::min(starter.steps / 10, most_warmup_steps));
  lines.all.push_back({"lr_schedule.min_lr", Datum::of_number(tidy_number(lr / 10))});
}

void add_layout(Lines& lines, const Starter& starter) {
  if (starter.gpu_is_unusable) lines.text("run.device", "cpu", "`zerotrain doctor` says why not the GPU");
  if (starter.ranks > 1) {
    lines.whole("zero.stage", starter.zero_stage, "0 to 3; higher saves memory, and sends more");
    if (starter.bucket_size) lines.whole("zero.reduce_bucket_size", *starter.bucket_size, "suits this many ranks");
    lines.whole("launch.nproc_per_node", starter.ranks);
  }
  if (starter.dtype != DType::f32) lines.text("precision.dtype", name_of(starter.dtype));
  lines.all.insert(lines.all.end(), starter.layout.begin(), starter.layout.end());
  if (starter.saving == Starter::Saving::bf16_state)
    lines.text("optimizer.state_dtype", "bf16", "to fit in memory; it changes the result");
}

void add_fine_tuning(Lines& lines, const Starter& starter) {
  constexpr std::int64_t validations = 10;
  if (!starter.model.empty() && (!starter.validation.empty() || starter.validation_split > 0)) {
    lines.all.push_back({"run.eval_at_start", Datum::of_boolean(true), "the starting model's score"});
    lines.whole("run.eval_every", ceil_div(starter.steps, validations));
    lines.whole("run.patience", 3, "ends after so many validations without a new best");
    lines.all.push_back({"checkpoint.keep_best", Datum::of_boolean(true), "in best/"});
  }
  if (starter.asks_for_lora) {
    lines.all.push_back({"lora.targets", Datum::of_texts({"all-linear"})});
  } else if (starter.has_lora()) {
    lines.whole("lora.rank", LoraConfig{}.rank, "training all weights would not fit in memory");
  }
  if (starter.saving == Starter::Saving::nf4)
    lines.text("lora.base_dtype", "nf4", "to fit in memory; it changes the result");
  if (starter.pairs)
    lines.all.push_back({"dpo.beta", Datum::of_number(DpoConfig{}.beta), "the data holds preference pairs"});
}

}  // namespace

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  names.reserve(presets.size());
  for (const Preset& preset : presets) names.emplace_back(preset.name);
  return names;
}

std::int64_t choose_sequence_length(const Starter& starter, std::int64_t tokens, std::int64_t longest_example,
                                    std::int64_t longest) {
  constexpr double fewest_rows = 16;
  constexpr std::int64_t tile = 128;
  std::int64_t length = starter.cuda ? 2048 : 512;
  if (longest_example > 0) {
    length = std::max(length, round_up(longest_example, tile));
  } else {
    if (!starter.cuda) length = starter.model.empty() ? 128 : 256;
    length = std::min(length, power_of_two_within(static_cast<double>(tokens) / fewest_rows));
  }
  return longest > 0 ? std::min(length, longest) : length;
}

void choose_batch_and_steps(Starter& starter) {
  constexpr double wanted_steps = 200;
  constexpr double fewest_steps = 20;
  constexpr double most_steps_on_a_cpu = 500;
  const double most_step_tokens = starter.cuda ? 0x1p19 : 0x1p11 * starter.ranks;
  const double most_micro_tokens = starter.cuda ? 0x1p14 : 0x1p11;
  const double tokens = tokens_to_train_on(starter);
  const auto length = static_cast<double>(starter.sequence_length);
  const std::int64_t rows_per_rank =
      power_of_two_within(std::min(tokens / wanted_steps, most_step_tokens) / length / starter.ranks);
  starter.global_size = rows_per_rank * starter.ranks;
  starter.micro_size = std::min(rows_per_rank, power_of_two_within(most_micro_tokens / length));
  double steps = std::max(tokens / length / static_cast<double>(starter.global_size), fewest_steps);
  if (!starter.cuda) steps = std::min(steps, most_steps_on_a_cpu);
  const double two_digits = std::pow(10, std::floor(std::log10(steps)) - 1);
  starter.steps = std::llround(std::round(steps / two_digits) * two_digits);
}

std::string starter_toml(const Starter& starter) {
  const double epochs = static_cast<double>(starter.steps * starter.global_size) /
                        static_cast<double>(std::max<std::int64_t>(starter.samples, 1));
  Lines lines;
  lines.text("run.output_dir", starter.output_dir);
  lines.whole("run.steps", starter.steps,
              fmt::format("about {} epochs; or set epochs instead",
                          epochs < 10 ? fmt::format("{:.2g}", epochs) : format_count(std::round(epochs))));
  add_model(lines, starter);
  add_data(lines, starter);
  add_optimizer(lines, starter);
  add_layout(lines, starter);
  add_fine_tuning(lines, starter);
  return toml_comment(starter.memory_note) +
         "# Paths are relative to this file. `zerotrain reference` lists every key.\n" + commented_toml(lines.all);
}

}  // namespace zt
