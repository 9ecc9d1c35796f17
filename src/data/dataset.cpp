#include "data/dataset.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "data/order.hpp"
#include "data/records/columns.hpp"
#include "data/records/record.hpp"
#include "data/source.hpp"
#include "support/error.hpp"
#include "support/random.hpp"

namespace zt {
namespace {

using namespace data;

enum class Use : std::uint8_t { train, validation };

std::string key_of(Use use) { return use == Use::train ? "data.train" : "data.validation"; }

/// Sources that are mixed by weight, each going through its own epochs.
class MixedDataset final : public Dataset {
 public:
  /// `sources` is empty in DataMode::inspect. For validation, they follow one another.
  MixedDataset(DataSummary summary, std::shared_ptr<const std::vector<Rows>> sources, std::span<const double> weights,
               const Config& config, Use use)
      : summary_(std::move(summary)),
        sources_(std::move(sources)),
        mixture_(weights),
        sequence_length_(config.data.sequence_length),
        endless_(use == Use::train),
        shuffles_(use == Use::train && config.data.shuffle),
        key_(mix(static_cast<std::uint64_t>(config.run.seed), "sample order")) {}

  [[nodiscard]] const DataSummary& summary() const override { return summary_; }

  void read(std::int64_t sample, const Row& row) const override {
    expect(std::ssize(row.tokens) == sequence_length_ && std::ssize(row.labels) == sequence_length_ &&
               std::ssize(row.positions) == sequence_length_,
           "a row has sequence_length elements");
    if (is_padding(sample)) {
      pad_row(row, 0);
      return;
    }
    const auto [source, index] = locate(sample);
    (*sources_)[source].read(index, row);
  }

  [[nodiscard]] std::int64_t label_count(std::int64_t sample) const override {
    if (is_padding(sample)) return 0;
    const auto [source, index] = locate(sample);
    return (*sources_)[source].label_count(index);
  }

  [[nodiscard]] std::int64_t padding(std::int64_t sample) const override {
    if (is_padding(sample)) return sequence_length_;
    const auto [source, index] = locate(sample);
    return (*sources_)[source].padding(index);
  }

  [[nodiscard]] std::vector<PairPlace> pairs(std::int64_t sample) const override {
    if (summary_.pairs == 0 || is_padding(sample)) return {};
    const auto [source, index] = locate(sample);
    std::vector<PairPlace> places = (*sources_)[source].pairs(index);
    for (const Rows& earlier : std::span(*sources_).first(source)) {
      for (PairPlace& place : places) place.number += earlier.pair_count();
    }
    return places;
  }

 private:
  [[nodiscard]] bool is_padding(std::int64_t sample) const { return !endless_ && sample >= summary_.samples; }

  [[nodiscard]] Mixture::Pick locate(std::int64_t sample) const {
    expect(!sources_->empty() && sample >= 0, "rows are read by their number, from data that was not only inspected");
    if (!endless_) {
      Mixture::Pick next{0, sample};
      while (next.sample >= sources_->at(next.source).count()) next.sample -= (*sources_)[next.source++].count();
      return next;
    }
    const Mixture::Pick pick = mixture_.pick(sample);
    const std::int64_t rows = (*sources_)[pick.source].count();
    const auto epoch = static_cast<std::uint64_t>(pick.sample / rows);
    const std::int64_t index = pick.sample % rows;
    return {pick.source, shuffles_ ? permute(index, rows, mix(mix(key_, pick.source), epoch)) : index};
  }

  DataSummary summary_;
  std::shared_ptr<const std::vector<Rows>> sources_;
  Mixture mixture_;
  std::int64_t sequence_length_;
  bool endless_;
  bool shuffles_;
  std::uint64_t key_;
};

struct SourceFiles {
  std::vector<InputFile> files;
  double weight = 1;

  [[nodiscard]] bool has_text() const { return std::ranges::any_of(files, &InputFile::holds_text); }
  [[nodiscard]] std::string name() const {
    const std::string first = files.front().path.string();
    return files.size() == 1 ? first : fmt::format("{} (with {} more)", first, files.size() - 1);
  }
};

bool has_chat_format(const DataConfig& data, const fs::path& model_folder) {
  try {
    return !data.chat.empty() || !data.chat_template.empty() || open_tokenizer(data, model_folder).has_chat_template();
  } catch (const InputError&) {
    return false;
  }
}

bool is_pair(const jinja::Value& record) { return !record["chosen"].is_missing() && !record["rejected"].is_missing(); }

std::string explain(const ShapeError& error, const Config& config, const fs::path& model_folder) {
  if (config.data.pairs) {
    return error.where +
           R"(: [dpo] trains on pairs, and this record lacks "chosen" or "rejected"; name your fields for )"
           "them in data.columns, or remove [dpo]";
  }
  return (is_pair(error.object)
              ? error.where + ": it is a preference pair; to train on both answers, add a [dpo] table\n"
              : "") +
         explain_shape(error.where, error.object, config.data.columns, has_chat_format(config.data, model_folder));
}

/// One source for each weight, or one of all the files. `problems` gets a line for each entry that is wrong.
std::vector<SourceFiles> find_files(const Config& config, const fs::path& model_folder, Use use,
                                    std::vector<std::string>& problems) {
  std::vector<SourceFiles> sources;
  for (const DataSource& entry : use == Use::train ? config.data.train : config.data.validation) {
    const bool weighted = use == Use::train && entry.weight;
    if (sources.empty() || weighted) sources.push_back({.weight = weighted ? entry.weight.value_or(1) : 1});
    try {
      const std::string where = fmt::format("{}: {}", config.origin(key_of(use)), key_of(use));
      for (const fs::path& path : expand_glob(entry.path, where)) {
        const InputFile& file = sources.back().files.emplace_back(identify_file(path, config.data));
        if (config.data.pairs && file.kind != FileKind::examples)
          throw InputError(R"({}: [dpo] needs records with "chosen" and "rejected"; give those, or remove [dpo])",
                           path.string());
      }
    } catch (const ShapeError& error) {
      problems.push_back(explain(error, config, model_folder));
    } catch (const InputError& error) {
      problems.emplace_back(error.what());
    }
  }
  return sources;
}

/// Opens both datasets, and gathers what the user should hear about them.
class DataOpener {
 public:
  DataOpener(const Config& config, const DataContext& context, bool has_text)
      : config_(&config), context_(&context), opener_(config, context, has_text) {}

  void open(std::span<const SourceFiles> sources, Use use, Data& into) {
    const DataConfig& data = config_->data;
    DataSummary summary;
    Digest fingerprint;
    Digest pairs_key;
    const auto rows = std::make_shared<std::vector<Rows>>();
    std::vector<double> weights;
    for (const SourceFiles& files : sources) {
      Source source = opener_.open(files.files, packing_for(use), {data.validation_split, use == Use::validation});
      const std::int64_t samples =
          stream_rows(source.stream_tokens, data.sequence_length, use == Use::validation) + source.packing.rows;
      check(source, samples, files, use);
      const bool separates = data.separate_documents && source.stream_tokens > 0;
      summary.samples += std::max<std::int64_t>(samples, 1);
      summary.tokens += source.stream_tokens + source.example_tokens;
      summary.estimated |= source.estimated;
      summary.examples_per_row = std::max(summary.examples_per_row, source.examples_per_row);
      fingerprint.add(source.fingerprint);
      weights.push_back(files.weight);
      int documents = separates ? max_examples_per_row : 1;
      if (context_->mode != DataMode::inspect) {
        pairs_key.add(source.files.pieces.filename().string());
        rows->emplace_back(std::move(source.files), data.sequence_length, context_->vocab_size, use == Use::validation);
        if (separates) documents = rows->back().limit_documents_per_row();
        if (data.pairs) summary.pairs += rows->back().pair_count();
      }
      summary.examples_per_row = std::max(summary.examples_per_row, documents);
    }
    if (use == Use::validation && data.validation_samples > 0) {
      summary.samples = std::min(summary.samples, data.validation_samples);
    }
    if (context_->mode != DataMode::inspect) summary.fingerprint = fingerprint.hex();
    summary.pairs_key = pairs_key.add(summary.samples).hex();
    const auto in_order = std::make_shared<MixedDataset>(summary, rows, weights, *config_, Use::validation);
    if (use == Use::train) {
      into.train = std::make_shared<MixedDataset>(summary, rows, weights, *config_, use);
      into.train_once = in_order;
    } else {
      if (context_->mode != DataMode::inspect) require_a_label(*in_order);
      into.validation = in_order;
    }
  }

  [[nodiscard]] const Findings& findings() const { return findings_; }
  [[nodiscard]] const DataTraits& traits() const { return traits_; }

  std::vector<std::string> notices() {
    const DataConfig& data = config_->data;
    for (std::string& notice : findings_.notices(sampled_)) notices_.push_back(std::move(notice));
    const auto say_if = [&](bool holds, std::string_view text) {
      if (holds) notices_.emplace_back(text);
    };
    const auto name_of = [&](const std::string& ours) {
      return data.columns.contains(ours) ? data.columns.at(ours) : ours;
    };
    say_if(traits_.used_alpaca_prompt,
           "there is no chat template, so instructions are put in Alpaca's own prompt, which the export gets as its "
           "template; data.chat sets another");
    say_if(traits_.bypassed_chat_format,
           "\"prompt\" and \"completion\" strings are joined as they are; to have them go through the chat format, as "
           "a server's questions do, set data.columns = { instruction = \"" +
               name_of("prompt") + "\", output = \"" + name_of("completion") + "\" }");
    say_if(lacks_eos_, no_eos_notice);
    say_if(!data.pack && !has_examples_, "data.pack has no effect: no file holds prompts and answers");
    for (const auto& [key, is_set] :
         {std::pair("chat", !data.chat.empty()), std::pair("split_turns", data.split_turns)}) {
      say_if(is_set && !traits_.used_chat_format,
             fmt::format("data.{} has no effect: no file holds conversations", key));
    }
    say_if(!data.chat_template.empty() && !traits_.used_chat_format,
           "data.chat_template is only exported: no file holds conversations");
    say_if(data.special_tokens == SpecialTokens::tokens && !traits_.used_chat_format && !traits_.used_alpaca_prompt,
           "data.special_tokens has no effect: no file holds conversations");
    say_if(data.separate_documents && !has_stream_, "data.separate_documents has no effect: no file holds documents");
    for (const auto& [ours, theirs] : data.columns) {
      say_if(!findings_.has(Finding::used_column, ours),
             fmt::format("data.columns.{} has no effect: no record has a use for {}", ours, excerpt(theirs)));
    }
    say_if(data.token_dtype == TokenDType::uint32 && !has_headerless_file_,
           "data.token_dtype has no effect: no file is a headerless .bin");
    return std::move(notices_);
  }

 private:
  [[nodiscard]] Packing packing_for(Use use) const {
    if (!config_->data.pack) return Packing::none;
    return use == Use::train && config_->data.shuffle ? Packing::tight : Packing::in_order;
  }

  void require_a_label(const Dataset& validation) const {
    for (std::int64_t sample = 0; sample < validation.samples(); ++sample) {
      if (validation.label_count(sample) > 0) return;
    }
    throw InputError(
        "{}: data.validation_samples = {} takes only rows without a label; raise it, or set it to 0 for all",
        config_->origin("data.validation_samples"), validation.samples());
  }

  void check(const Source& source, std::int64_t samples, const SourceFiles& files, Use use) {
    const std::string name = files.name();
    const std::int64_t length = config_->data.sequence_length;
    const PackingCounts& counts = source.packing;
    traits_.add(source.traits);
    findings_.add(source.findings);
    sampled_ |= source.estimated;
    has_stream_ |= source.stream_tokens > 0;
    lacks_eos_ |= source.lacks_eos;
    has_examples_ |= counts.examples > 0;
    has_headerless_file_ |= source.has_headerless_file;
    if (const auto odd = std::ranges::find_if(files.files, &InputFile::looks_like_records); odd != files.files.end()) {
      notices_.push_back(
          odd->path.string() +
          ": it starts like JSON, and is trained as plain text; to have its records read, end its name in .jsonl");
    }
    const double split = config_->data.validation_split;
    if (split > 0 && !source.estimated && counts.examples == 0 && source.stream_tokens < 2) {
      throw InputError("{}: data.validation_split = {} {} of {}; {} it, or give data.validation files of their own",
                       config_->origin("data.validation_split"), split,
                       use == Use::train ? "leaves nothing to train on" : "happens to hold out nothing", name,
                       use == Use::train ? "lower" : "raise");
    }
    if (split > 0 && use == Use::validation && std::ranges::count(files.files, FileKind::tokens, &InputFile::kind) > 0)
      notices_.emplace_back("data.validation_split holds out the end of each token file, whatever its content");
    if (config_->data.pairs && counts.examples > 0) return check_pairs(source, name);
    const bool all_left_out =
        source.findings.count(Finding::bad_answer) + source.findings.count(Finding::needs_media) > 0 && samples == 0;
    if (!source.estimated && (counts.examples > 0 || all_left_out) && counts.label_free == counts.examples) {
      if (counts.truncated == 0) {
        std::vector<std::string> lines = source.findings.notices(false);
        lines.push_back(name +
                        ": no example has an answer to train on, so there is nothing to learn; add assistant turns");
        throw InputError("{}", fmt::join(lines, "\n"));
      }
      throw InputError(
          "{}: data.sequence_length = {} cuts off every answer, so no token has a label; raise it, or "
          "shorten the prompts",
          name, length);
    }
    if (!source.estimated && samples == 0) {
      throw InputError("{}: it has {} tokens, and one sample needs {}; add data{}", name, source.stream_tokens,
                       use == Use::train ? length + 1 : 2, use == Use::train ? ", or lower data.sequence_length" : "");
    }
    const auto some = [&](std::int64_t count) {
      return fmt::format("{}: {}{} of {} examples", name, source.estimated ? "about " : "", count, counts.examples);
    };
    if (counts.truncated > 0) {
      notices_.push_back(fmt::format("{} are truncated at data.sequence_length = {}", some(counts.truncated), length));
    }
    if (counts.label_free > 0) {
      notices_.push_back(fmt::format("{} have no labelled token{}", some(counts.label_free),
                                     config_->data.pack ? ", and are left out" : ""));
    }
  }

  void check_pairs(const Source& source, const std::string& name) {
    const PackingCounts& counts = source.packing;
    const std::string too_long = fmt::format(
        "are longer than a row, which holds both answers, each with its prompt; data.sequence_length = {} "
        "would hold all",
        source.findings.longest_example);
    for (const auto& [count, why] :
         {std::pair(counts.truncated, too_long), {counts.label_free, "have an answer with no token to train on"}}) {
      if (count == 0) continue;
      const std::string some =
          fmt::format("{}: {}{} of {} pairs", name, source.estimated ? "about " : "", count, counts.examples);
      if (counts.rows == 0 && !source.estimated) throw InputError("{} {}", some, why);
      notices_.push_back(fmt::format("{} are left out, since they {}", some, why));
    }
  }

  const Config* config_;
  const DataContext* context_;
  SourceOpener opener_;
  std::vector<std::string> notices_;
  DataTraits traits_;
  Findings findings_;
  bool sampled_ = false;
  bool has_stream_ = false;
  bool lacks_eos_ = false;
  bool has_examples_ = false;
  bool has_headerless_file_ = false;
};

}  // namespace

Data open_data(const Config& config, const DataContext& context) {
  expect(!config.data.train.empty() && config.data.sequence_length > 0, "the config was checked");
  std::vector<std::string> problems;
  const std::vector<SourceFiles> train = find_files(config, context.model_folder, Use::train, problems);
  std::vector<SourceFiles> validation = find_files(config, context.model_folder, Use::validation, problems);
  if (!problems.empty()) throw InputError("{}", fmt::join(problems, "\n"));
  if (config.data.validation_split > 0) {
    std::vector<InputFile>& all = validation.emplace_back().files;
    for (const SourceFiles& source : train) all.insert(all.end(), source.files.begin(), source.files.end());
  }
  // Even where only token files are read, the tokenizer is copied beside the trained model.
  if (const std::string& tokenizer = config.data.tokenizer; !tokenizer.empty() && tokenizer != "bytes") {
    if (!has_tokenizer_files(tokenizer)) {
      throw InputError(
          "{}: data.tokenizer: there is no tokenizer at {}; give a tokenizer.json, a folder with one, or "
          "\"bytes\"",
          config.origin("data.tokenizer"), tokenizer);
    }
  }
  read_given_template(config.data);
  Data data;
  data.has_text =
      std::ranges::any_of(train, &SourceFiles::has_text) || std::ranges::any_of(validation, &SourceFiles::has_text);
  DataOpener opener(config, context, data.has_text);
  try {
    opener.open(train, Use::train, data);
    data.added_tokens.assign(opener.findings().added_tokens.begin(), opener.findings().added_tokens.end());
    data.end_tokens.assign(opener.findings().end_tokens.begin(), opener.findings().end_tokens.end());
    data.used_alpaca_prompt = opener.traits().used_alpaca_prompt;
    if (!validation.empty()) opener.open(validation, Use::validation, data);
  } catch (const ShapeError& error) {
    throw InputError("{}", explain(error, config, context.model_folder));
  }
  data.longest_example = opener.findings().longest_example;
  data.notices = opener.notices();
  return data;
}

DataGuess guess_data(const Config& config, const fs::path& model_folder) {
  try {
    for (const auto* sources : {&config.data.train, &config.data.validation}) {
      for (const DataSource& source : *sources) {
        for (const fs::path& path : expand_glob(source.path, "")) identify_file(path, config.data);
      }
    }
  } catch (const ShapeError& error) {
    DataGuess guess{guess_columns(error.object, has_chat_format(config.data, model_folder)), is_pair(error.object)};
    if (guess.pairs)
      std::erase_if(guess.columns,
                    [](const auto& column) { return column.second == "chosen" || column.first == column.second; });
    return guess;
  } catch (const InputError&) {
    return {};  // Opening the data will say what is wrong.
  }
  return {};
}

}  // namespace zt
