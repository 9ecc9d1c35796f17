#include "data/dataset.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "data/order.hpp"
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
  /// `sources` is empty in DataMode::inspect.
  MixedDataset(DataSummary summary, std::vector<Rows> sources, std::span<const double> weights, const Config& config,
               Use use)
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
    sources_[source].read(index, row);
  }

  [[nodiscard]] std::int64_t label_count(std::int64_t sample) const override {
    if (is_padding(sample)) return 0;
    const auto [source, index] = locate(sample);
    return sources_[source].label_count(index);
  }

 private:
  [[nodiscard]] bool is_padding(std::int64_t sample) const { return !endless_ && sample >= summary_.samples; }

  [[nodiscard]] Mixture::Pick locate(std::int64_t sample) const {
    expect(!sources_.empty() && sample >= 0, "rows are read by their number, from data that was not only inspected");
    const Mixture::Pick pick = mixture_.pick(sample);
    const std::int64_t rows = sources_[pick.source].count();
    const auto epoch = static_cast<std::uint64_t>(pick.sample / rows);
    const std::int64_t index = pick.sample % rows;
    return {pick.source, shuffles_ ? permute(index, rows, mix(mix(key_, pick.source), epoch)) : index};
  }

  DataSummary summary_;
  std::vector<Rows> sources_;
  Mixture mixture_;
  std::int64_t sequence_length_;
  bool endless_;
  bool shuffles_;
  std::uint64_t key_;
};

struct SourceFiles {
  std::vector<InputFile> files;
  double weight = 1;

  [[nodiscard]] bool has_text() const {
    return std::ranges::any_of(files, [](const InputFile& file) { return file.kind != FileKind::tokens; });
  }
  [[nodiscard]] std::string name() const {
    const std::string first = files.front().path.string();
    return files.size() == 1 ? first : fmt::format("{} (with {} more)", first, files.size() - 1);
  }
};

/// One source for each weight, or one of all the files. `problems` gets a line for each entry that is wrong.
std::vector<SourceFiles> find_files(const Config& config, Use use, std::vector<std::string>& problems) {
  std::vector<SourceFiles> sources;
  for (const DataSource& entry : use == Use::train ? config.data.train : config.data.validation) {
    const bool weighted = use == Use::train && entry.weight;
    if (sources.empty() || weighted) sources.push_back({.weight = weighted ? entry.weight.value_or(1) : 1});
    try {
      const std::string where = fmt::format("{}: {}", config.origin(key_of(use)), key_of(use));
      for (const fs::path& path : expand_glob(entry.path, where)) sources.back().files.push_back(identify_file(path));
    } catch (const InputError& error) {
      problems.emplace_back(error.what());
    }
  }
  return sources;
}

/// Opens both datasets, and gathers what the user should hear about them.
class DataOpener {
 public:
  DataOpener(const Config& config, const DataContext& context)
      : config_(&config), context_(&context), opener_(config.data, context) {}

  std::shared_ptr<const Dataset> open(std::span<const SourceFiles> sources, Use use) {
    const DataConfig& data = config_->data;
    DataSummary summary;
    Digest fingerprint;
    std::vector<Rows> rows;
    std::vector<double> weights;
    for (const SourceFiles& files : sources) {
      Source source = opener_.open(files.files, packing_for(use));
      const std::int64_t samples =
          stream_rows(source.stream_tokens, data.sequence_length, use == Use::validation) + source.packing.rows;
      check(source, samples, files.name(), use);
      summary.samples += std::max<std::int64_t>(samples, 1);
      summary.tokens += source.stream_tokens + source.example_tokens;
      summary.estimated |= source.estimated;
      summary.examples_per_row = std::max(summary.examples_per_row, source.examples_per_row);
      fingerprint.add(source.fingerprint);
      weights.push_back(files.weight);
      if (context_->mode == DataMode::inspect) continue;
      rows.emplace_back(std::move(source.files), data.sequence_length, context_->vocab_size, use == Use::validation);
    }
    if (use == Use::validation && data.validation_samples > 0) {
      summary.samples = std::min(summary.samples, data.validation_samples);
    }
    if (context_->mode != DataMode::inspect) summary.fingerprint = fingerprint.hex();
    auto dataset = std::make_shared<MixedDataset>(std::move(summary), std::move(rows), weights, *config_, use);
    if (use == Use::validation && context_->mode != DataMode::inspect) require_a_label(*dataset);
    return dataset;
  }

  std::vector<std::string> notices() {
    const DataConfig& data = config_->data;
    const auto say_if = [&](bool holds, std::string_view text) {
      if (holds) notices_.emplace_back(text);
    };
    say_if(traits_.used_alpaca_prompt,
           "there is no chat template, so instructions are put in Alpaca's own prompt; data.chat sets another");
    say_if(traits_.bypassed_chat_format,
           "\"prompt\" and \"completion\" strings are joined as they are; write \"messages\" to use the chat format");
    say_if(lacks_eos_, no_eos_notice);
    say_if(!data.pack && !has_examples_, "data.pack has no effect: no file holds prompts and answers");
    say_if(!data.chat.empty() && !traits_.used_chat_format, "data.chat has no effect: no file holds conversations");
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

  void check(const Source& source, std::int64_t samples, const std::string& name, Use use) {
    const std::int64_t length = config_->data.sequence_length;
    const PackingCounts& counts = source.packing;
    traits_.add(source.traits);
    lacks_eos_ |= source.lacks_eos;
    has_examples_ |= counts.examples > 0;
    has_headerless_file_ |= source.has_headerless_file;
    if (!source.estimated && counts.examples > 0 && counts.label_free == counts.examples) {
      if (counts.truncated == 0) {
        throw InputError("{}: no example has an answer, so there is nothing to learn; add assistant turns", name);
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

  const Config* config_;
  const DataContext* context_;
  SourceOpener opener_;
  std::vector<std::string> notices_;
  DataTraits traits_;
  bool lacks_eos_ = false;
  bool has_examples_ = false;
  bool has_headerless_file_ = false;
};

}  // namespace

Data open_data(const Config& config, const DataContext& context) {
  expect(!config.data.train.empty() && config.data.sequence_length > 0, "the config was checked");
  std::vector<std::string> problems;
  const std::vector<SourceFiles> train = find_files(config, Use::train, problems);
  const std::vector<SourceFiles> validation = find_files(config, Use::validation, problems);
  if (!problems.empty()) throw InputError("{}", fmt::join(problems, "\n"));
  // Even where only token files are read, the tokenizer is copied beside the trained model.
  if (const std::string& tokenizer = config.data.tokenizer; !tokenizer.empty() && tokenizer != "bytes") {
    if (!has_tokenizer_files(tokenizer)) {
      throw InputError(
          "{}: data.tokenizer: there is no tokenizer at {}; give a tokenizer.json, a folder with one, or "
          "\"bytes\"",
          config.origin("data.tokenizer"), tokenizer);
    }
  }
  DataOpener opener(config, context);
  Data data;
  data.train = opener.open(train, Use::train);
  if (!validation.empty()) data.validation = opener.open(validation, Use::validation);
  data.notices = opener.notices();
  data.has_text =
      std::ranges::any_of(train, &SourceFiles::has_text) || std::ranges::any_of(validation, &SourceFiles::has_text);
  return data;
}

}  // namespace zt
