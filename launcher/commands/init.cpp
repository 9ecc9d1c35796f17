#include <algorithm>
#include <cmath>
#include <map>

#include "config/commented_toml.hpp"
#include "config/field.hpp"
#include "config/starter.hpp"
#include "data/files/inputs.hpp"
#include "data/tokenizer.hpp"
#include "engine/cuda/cuda_device.hpp"
#include "engine/fitting.hpp"
#include "engine/starting_model.hpp"
#include "launcher/command.hpp"
#include "launcher/commands/dry_run.hpp"
#include "launcher/sample_text.hpp"
#include "support/folders.hpp"
#include "support/log.hpp"
#include "support/machine.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

using Saving = Starter::Saving;

/// The memory that the job may take.
struct Budget {
  std::int64_t bytes = 0;
  bool for_each_rank = false;  ///< Or else for all ranks together.
};

/// A path from the command line, as the config has to spell it.
std::string seen_from(const fs::path& config_file, const std::string& typed) {
  const fs::path way_back = fs::relative(fs::current_path(), fs::absolute(config_file).parent_path());
  return way_back == "." || typed.starts_with("~/") ? typed : (way_back / typed).string();
}

void check_target(const fs::path& file, bool force) {
  std::error_code unreadable;
  if (is_folder(file) || !file.has_filename()) {
    throw InputError("--output: {} is a folder; name a file, such as {}", file.string(), (file / "run.toml").string());
  }
  if (!is_folder(fs::absolute(file).parent_path())) {
    throw InputError("--output: there is no folder {}; make it first", file.parent_path().string());
  }
  if (is_present(file) && !fs::is_regular_file(file, unreadable)) {
    throw InputError("--output: {} is not a plain file; name one, such as run.toml", file.string());
  }
  if (!force && is_present(file) && fs::file_size(file, unreadable) > 0) {
    throw InputError("{}: it already exists; choose another name with --output, or replace it with --force",
                     file.string());
  }
}

/// STEM.EXTENSION or, failing that, the first of STEM-2.EXTENSION and so on for which `is_free` holds.
template <class IsFree>
std::string free_name(const std::string& stem, const std::string& extension, const IsFree& is_free) {
  std::string name = stem + extension;
  for (int number = 2; !is_free(name); ++number) name = fmt::format("{}-{}{}", stem, number, extension);
  return name;
}

std::string write_sample_text(const fs::path& folder) {
  std::string name = free_name("sample", ".txt", [&](const std::string& candidate) {
    const fs::path file = folder / candidate;
    std::error_code unreadable;
    return !is_present(file) || (fs::file_size(file, unreadable) == sample_text.size() &&
                                 read_text(file, std::ssize(sample_text)) == sample_text);
  });
  write_atomically(folder / name, sample_text);
  log_info(fmt::format("no --data was given, so the run trains on a sample text, {}", (folder / name).string()));
  return name;
}

void name_model(Starter& starter, const Arguments& arguments, const fs::path& file) {
  constexpr std::int64_t byte_values = 256;
  const std::optional<std::string> model = arguments.text("--model");
  if (model && arguments.has("--preset")) {
    throw InputError("--preset: it is the size of a random start, and --model has its own; give one of them");
  }
  starter.asks_for_lora = arguments.has("--lora");
  if (!model && starter.asks_for_lora) throw InputError("--lora: it adapts a trained model; add --model");
  const std::string tokenizer = arguments.text("--tokenizer").value_or("");
  const bool has_tokenizer_file = !tokenizer.empty() && lower_case(tokenizer) != "bytes";
  starter.tokenizer = has_tokenizer_file ? seen_from(file, tokenizer) : lower_case(tokenizer);
  std::string name;
  if (model) {
    const bool from_the_hub = schema::is_hub_id(*model) && !is_present(*model);
    starter.model = from_the_hub ? *model : seen_from(file, *model);
    // It stays a path even if the folder goes missing.
    if (!from_the_hub && schema::is_hub_id(starter.model)) starter.model.insert(0, "./");
    name = (fs::absolute(*model) / "").lexically_normal().parent_path().filename().string();
  } else {
    name = starter.preset = arguments.text("--preset").value_or(preset_names().front());
    starter.vocab_size = byte_values;
  }
  if (!model && has_tokenizer_file) {
    const Tokenizer loaded = Tokenizer::load(tokenizer);
    starter.vocab_size = loaded.vocab_size();
    starter.bos_id = loaded.bos();
    starter.eos_id = loaded.eos();
  }
  starter.output_dir = free_name(
      "runs/" + name, "", [&](const std::string& candidate) { return !is_present(file.parent_path() / candidate); });
}

Budget survey_machine(Starter& starter, const Arguments& arguments) {
  constexpr int first_with_bf16 = 80;
  constexpr std::int64_t most_ranks = 4096;
  const CudaSurvey survey = survey_cuda();
  starter.cuda = !survey.gpus.empty();
  starter.gpu_is_unusable = survey.gpu_present && !starter.cuda;
  starter.cores = usable_cores();
  starter.ranks = static_cast<int>(
      arguments.count("--nproc-per-node", most_ranks).value_or(starter.cuda ? std::ssize(survey.gpus) : 1));
  starter.global_size = starter.ranks;
  if (starter.cuda) {
    uses_cuda(DeviceChoice::cuda, starter.ranks, survey);
    const Gpu oldest = std::ranges::min(survey.gpus, {}, &Gpu::compute_capability);
    starter.dtype = oldest.compute_capability >= first_with_bf16 ? DType::bf16 : DType::f16;
  }
  if (const auto stated = stated_device_memory(arguments)) return {*stated, true};
  // The rest is for other programs, and on a CPU for the libraries.
  if (starter.cuda) return {std::ranges::min(survey.gpus, {}, &Gpu::memory_bytes).memory_bytes / 20 * 19, true};
  if (const auto machine = machine_memory()) return {machine->available_bytes / 10 * 8, false};
  throw InputError("this system does not say how much memory it has; give it with --device-memory");
}

bool holds_examples(const std::vector<DataSource>& sources, const DataConfig& config) {
  try {
    return std::ranges::any_of(sources, [&](const DataSource& source) {
      return std::ranges::any_of(data::expand_glob(source.path, ""), [&](const fs::path& path) {
        return data::identify_file(path, config).holds_examples();
      });
    });
  } catch (const InputError&) {
    return false;  // Opening the data will say what is wrong.
  }
}

/// Sizes a job by loading and planning drafts of its file, which is not written until one fits.
class Sizer {
 public:
  Sizer(Starter starter, fs::path file, Budget budget)
      : starter_(std::move(starter)), file_(std::move(file)), budget_(budget) {}

  void size(std::optional<std::int64_t> sequence_length, std::optional<std::int64_t> steps) {
    constexpr std::int64_t shortest_row = 64;
    open_model(load_draft());
    const DataGuess guess = guess_data(load_draft(), context_.model_folder);
    starter_.columns = guess.columns;
    starter_.pairs = guess.pairs;
    starter_.sequence_length = sequence_length ? *sequence_length : choose_length();
    if (!starter_.model.empty() && starter_.validation.empty()) hold_out();
    const Starter roomy = starter_;
    for (std::int64_t length = roomy.sequence_length;; length /= 2) {
      for (const Saving saving : {Saving::none, Saving::bf16_state, Saving::lora, Saving::nf4}) {
        if (saving >= Saving::lora && roomy.model.empty()) break;
        if (roomy.asks_for_lora && (saving == Saving::bf16_state || saving == Saving::lora)) continue;
        starter_ = roomy;
        starter_.sequence_length = length;
        starter_.saving = saving;
        if (fit_draft(steps)) return;
      }
      if (sequence_length || length <= shortest_row) break;
    }
    throw InputError(
        "the job does not fit in the {} that is free for it, under any layout or with {}; take a smaller model or more "
        "devices",
        format_bytes(budget_.bytes), roomy.model.empty() ? "optimizer state in bf16" : "LoRA on an NF4 base");
  }

  [[nodiscard]] const Starter& starter() const { return starter_; }

  [[nodiscard]] Job plan_draft() const {
    return prepare_job({.config = {.file = file_}, .config_text = starter_toml(starter_)});
  }

  /// A message about a draft points at a line of a file that does not exist. This makes it name the flag instead.
  [[nodiscard]] std::string blame_flags(std::string message) const {
    const std::map<std::string, std::string> flags{
        {"model.vocab_size", "--tokenizer"},          {"model.from", "--model"},         {"data.train", "--data"},
        {"data.validation", "--validation"},          {"data.tokenizer", "--tokenizer"}, {"run.steps", "--steps"},
        {"data.sequence_length", "--sequence-length"}};
    Problems ignored;
    for (const auto& [key, origin] : load_config_text(starter_toml(starter_), {.file = file_}, 0, ignored).origins) {
      const std::string place = origin + ": ";
      for (std::size_t at = message.find(place); at != std::string::npos; at = message.find(place)) {
        message.replace(at, place.size(), flags.contains(key) ? flags.at(key) + ": " : "");
      }
    }
    for (const auto& [key, flag] : flags) {
      if (message.find(key) != std::string::npos && message.find(flag) == std::string::npos) {
        message += fmt::format("\n(in init, {} comes from {})", key, flag);
      }
    }
    return message;
  }

 private:
  [[nodiscard]] Config load_draft() const {
    Problems problems;
    Config config = load_config_text(starter_toml(starter_), {.file = file_}, 0, problems);
    problems.raise_if_any();
    return config;
  }

  void open_model(Config config) {
    Problems problems;
    const std::optional<StartingModel> start = describe_start(config, Fetch::small_files, problems);
    problems.raise_if_any();
    const Model& model = start->model;
    context_ = {start->source.tokenizer, model.vocab_size, model.eos_ids, DataMode::inspect};
    starter_.parameters = count_parameters(model.parameters).all;
    longest_sequence_ = model.trained_length;
  }

  /// A twentieth, or less where that would make validations slow, or more where it happens to be nothing.
  void hold_out() {
    const double most_tokens = starter_.cuda ? 1e6 : 2e4;
    const auto tokens = static_cast<double>(open_data(load_draft(), context_).train->tokens());
    const double least = std::min(0.05, std::pow(10, std::ceil(std::log10(most_tokens / tokens))));
    for (const double share : {least, 0.1, 0.2}) {
      starter_.validation_split = tidy_number(share);
      try {
        open_data(load_draft(), context_);
        return;
      } catch (const InputError&) {
        starter_.validation_split = 0;
      }
    }
    log_notice("the data is too small to hold some out; --validation gives files for a validation loss");
  }

  [[nodiscard]] std::int64_t choose_length() const {
    Config config = load_draft();
    // Rows of the draft's length would hold no example, and rows that hold any would be longer than a small text.
    if (holds_examples(config.data.train, config.data) || holds_examples(config.data.validation, config.data)) {
      config.data.sequence_length = std::numeric_limits<std::int32_t>::max();
    }
    // The longest example may be anywhere, so this reads more than a dry-run does.
    constexpr std::int64_t surveyed_bytes = 64 << 20;
    Data data = open_data(config, context_);
    if (data.longest_example > 0 && data.train->summary().estimated) {
      DataContext wider = context_;
      wider.inspected_bytes = surveyed_bytes;
      data = open_data(config, wider);
    }
    return choose_sequence_length(starter_, data.train->tokens(), data.longest_example, longest_sequence_);
  }

  [[nodiscard]] std::int64_t need_of(const Prediction& prediction) const {
    return budget_.for_each_rank ? largest_device_need(prediction)
                                 : largest_host_need(prediction, starter_.ranks, false);
  }

  /// On a CPU, what is offloaded stays in the same memory.
  [[nodiscard]] std::optional<FittingLayout> fitting_layout(const Job& job) const {
    Prediction prediction = predict(job.plan, job.config, job.profile(), job.cuda());
    if (need_of(prediction) <= budget_.bytes)
      return FittingLayout{.config = job.config, .prediction = std::move(prediction)};
    MemoryLimits limits{.node_bytes = budget_.bytes};
    if (budget_.for_each_rank) limits = {.device_bytes = budget_.bytes};
    if (const auto machine = machine_memory(); machine && job.cuda())
      limits.node_bytes = machine->available_bytes / 10 * 8;
    const LayoutAnswer answer = find_layouts(question_for(job, starter_.ranks, limits, {.may_offload = job.cuda()}));
    return answer.layouts.empty() ? std::nullopt : std::optional(answer.layouts.front());
  }

  bool fit_draft(std::optional<std::int64_t> steps) {
    starter_.samples = open_data(load_draft(), context_).train->samples();
    choose_batch_and_steps(starter_);
    starter_.steps = steps.value_or(starter_.steps);
    const Job job = plan_draft();
    const std::optional<FittingLayout> layout = fitting_layout(job);
    if (!layout) return false;
    const Config& chosen = layout->config;
    starter_.micro_size = chosen.batch.micro_size;
    starter_.zero_stage = chosen.zero.stage;
    starter_.ranks_per_replica = chosen.ranks_per_replica();
    for (const std::string& set : layout->sets) {
      const std::string key = set.substr(0, set.find('='));
      const std::string value = set.substr(key.size() + 1);
      if (key.starts_with("batch.") || key == "zero.stage") continue;
      starter_.layout.push_back({key, parse_toml_value(value).value_or(Datum::of_text(value)), "to fit in memory"});
    }
    std::int64_t bytes = need_of(layout->prediction);
    if (const auto advice =
            advise_bucket_size(job, chosen, [&](const Prediction& with) { return need_of(with) <= budget_.bytes; })) {
      starter_.bucket_size = advice->size;
      bytes = need_of(advice->prediction);
    }
    starter_.memory_note = fmt::format(
        "{} parameters; {} {} of the {} that is free for it.", format_count(static_cast<double>(starter_.parameters)),
        budget_.for_each_rank ? "a rank needs" : "the run needs", format_bytes(bytes), format_bytes(budget_.bytes));
    return true;
  }

  Starter starter_;
  fs::path file_;
  Budget budget_;
  DataContext context_{.mode = DataMode::inspect};
  std::int64_t longest_sequence_ = 0;
};

int run_init(const Arguments& arguments) {
  constexpr std::int64_t most_tokens = 10'000'000;
  constexpr std::int64_t most_steps = 1'000'000'000;
  const fs::path file = arguments.text("--output").value_or("run.toml");
  check_target(file, arguments.has("--force"));
  const std::optional<std::int64_t> length = arguments.count("--sequence-length", most_tokens);
  const std::optional<std::int64_t> steps = arguments.count("--steps", most_steps);
  Starter starter;
  name_model(starter, arguments, file);
  const Budget budget = survey_machine(starter, arguments);
  for (const std::string& path : arguments.all("--data")) starter.train.push_back(seen_from(file, path));
  for (const std::string& path : arguments.all("--validation")) starter.validation.push_back(seen_from(file, path));
  if (starter.train.empty()) starter.train = {write_sample_text(file.parent_path())};

  Sizer sizer(starter, file, budget);
  try {
    sizer.size(length, steps);
    for (const std::string& notice : sizer.plan_draft().notices) log_notice(notice);
  } catch (const InputError& error) {
    throw InputError("{}", sizer.blame_flags(error.what()));
  }
  if (const Saving saving = sizer.starter().saving; saving != Saving::none) {
    constexpr std::array taken{"optimizer state in bf16", "LoRA", "LoRA on an NF4 base"};
    log_notice(fmt::format("no layout fits the job as it was, so the file has {}, which changes the result",
                           taken.at(static_cast<std::size_t>(saving) - 1)));
  }
  if (!sizer.starter().columns.empty())
    log_notice(
        "data.columns is a guess at what the data's fields mean; see that `zerotrain data` shows what you expect");
  write_atomically(file, starter_toml(sizer.starter()));
  log_info(
      fmt::format("wrote {}\n{}\nNext:\n  zerotrain --config {config} --dry-run\n  zerotrain --config {config}\n"
                  "  zerotrain generate {model} --prompt 'Once upon a time'",
                  file.string(), sizer.starter().memory_note, fmt::arg("config", shell_word(file.string())),
                  fmt::arg("model", shell_word((file.parent_path() / starter.output_dir / "final").string()))));
  return exit_finished;
}

}  // namespace

Command init_command() {
  using Kind = Flag::Kind;
  return {.name = "init",
          .summary = "Write a run.toml that fits this machine",
          .examples =
              "zerotrain init --model ./my-model --data chats.jsonl\n"
              "zerotrain init --preset small --data 'corpus/*.txt'",
          .flags = {{"--model", Kind::path, "DIR", "A Hugging Face folder or hub id to fine-tune"},
                    {"--lora", Kind::toggle, "", "Train a LoRA adapter on it, and not all of its weights"},
                    {"--preset", Kind::text, "SIZE", "Or the size of a Llama with a random start; by default the first",
                     false, false, preset_names()},
                    {"--data", Kind::path, "FILE", "Files or globs to train on; by default a sample text", false, true},
                    {"--validation", Kind::path, "FILE",
                     "Files or globs for the validation loss; a fine-tune otherwise holds some out", false, true},
                    {"--tokenizer", Kind::path, "PATH", "A folder, a tokenizer.json or bytes; by default the model's"},
                    {"--sequence-length", Kind::integer, "N", "Tokens in a row"},
                    {"--steps", Kind::integer, "N", "Optimizer steps; on a CPU, a few minutes' worth by default"},
                    {"--nproc-per-node", Kind::integer, "N", "Ranks; by default one for each GPU, or one on a CPU"},
                    {"--device-memory", Kind::text, "SIZE", "The most that a rank may take, as in 24GiB"},
                    {"--output", Kind::path, "FILE", "The file to write; run.toml by default"},
                    {"--force", Kind::toggle, "", "Replace that file if it exists"}},
          .run = run_init};
}

}  // namespace zt
