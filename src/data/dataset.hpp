#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "config/config.hpp"

namespace zt {

/// The label of a position that is not trained.
inline constexpr std::int32_t no_label = -1;

/// One row of a batch. Each span has data.sequence_length elements.
struct Row {
  std::span<std::int32_t> tokens;
  std::span<std::int32_t> labels;       ///< What each position predicts, or no_label.
  std::span<std::int32_t> positions;    ///< Counts from 0 in each example and in the padding; a 0 starts a segment.
  std::int32_t* real_tokens = nullptr;  ///< If given, a row that ends in padding says here how many come before that.
};

/// Where in its row a pair lies: the chosen example up to `middle`, and the rejected one from there.
struct PairPlace {
  std::int32_t begin = 0, middle = 0, end = 0;
  std::int64_t number = 0;  ///< Among the dataset's pairs, whatever the order of the rows.
};

/// What is known of a dataset once it is open.
struct DataSummary {
  std::int64_t samples = 0;  ///< Rows in one epoch.
  std::int64_t tokens = 0;
  int examples_per_row = 1;  ///< The most in any row; if `estimated`, the most that there could be.
  bool estimated = false;    ///< Whether samples and tokens are estimates. Only in DataMode::inspect.
  std::string fingerprint;   ///< Of the content, whatever the files' names and times. Empty in DataMode::inspect.
  std::int64_t pairs = 0;
  std::string pairs_key;  ///< Another one wherever a number stands for another pair.
};

/// Rows by their number. Any number of threads may read at once.
///
/// Training data is endless: sample numbers run on into the next epoch, in an order that depends on the seed and the
/// epoch alone. Validation data is in file order, and a row at or past samples() is all padding, with no label.
class Dataset {
 public:
  Dataset() = default;
  Dataset(const Dataset&) = delete;
  Dataset& operator=(const Dataset&) = delete;
  virtual ~Dataset() = default;

  [[nodiscard]] virtual const DataSummary& summary() const = 0;
  /// Fills a row. A token outside the vocabulary is an InputError that names the file.
  virtual void read(std::int64_t sample, const Row& row) const = 0;
  /// How many labels read() would give, without reading the tokens.
  [[nodiscard]] virtual std::int64_t label_count(std::int64_t sample) const = 0;
  /// Likewise how many of its positions are padding.
  [[nodiscard]] virtual std::int64_t padding(std::int64_t /*sample*/) const { return 0; }
  [[nodiscard]] virtual std::vector<PairPlace> pairs(std::int64_t /*sample*/) const { return {}; }

  [[nodiscard]] std::int64_t samples() const { return summary().samples; }
  [[nodiscard]] std::int64_t tokens() const { return summary().tokens; }
  [[nodiscard]] const std::string& fingerprint() const { return summary().fingerprint; }
};

enum class DataMode : std::uint8_t {
  inspect,  ///< For dry-runs: writes nothing, and looks only at the start of large files. Rows cannot be read.
  check,    ///< For the launcher: fills the cache, and scans token files for ids outside the vocabulary.
  read,     ///< For ranks: the same, without that scan. It still fills the cache if the launcher has not.
};

struct DataContext {
  std::filesystem::path model_folder;  ///< With the model's tokenizer; empty without model.from.
  std::int64_t vocab_size = 0;         ///< The model's.
  std::vector<std::int32_t> eos_ids;   ///< From the model's config; the first serves where the tokenizer names none.
  DataMode mode = DataMode::check;
  std::int64_t inspected_bytes = 4 << 20;  ///< About how much of a source DataMode::inspect tokenizes.
};

struct Data {
  std::shared_ptr<const Dataset> train;
  std::shared_ptr<const Dataset> train_once;  ///< Each of its rows once, as validation data has them.
  std::shared_ptr<const Dataset> validation;  ///< Null if there is none.
  std::vector<std::string> notices;           ///< Truncated and label-free examples, and the like.
  bool has_text = false;                      ///< Whether any file needs the tokenizer.
  std::int64_t longest_example = 0;           ///< In tokens, of those that were read.
  std::vector<std::int32_t> end_tokens;       ///< Those that end trained answers.
  std::vector<std::int32_t> added_tokens;     ///< The tokenizer's added tokens that training's records come to.
  bool used_alpaca_prompt = false;

  [[nodiscard]] int examples_per_row() const {
    return std::max(train->summary().examples_per_row, validation ? validation->summary().examples_per_row : 1);
  }
};

/// Opens data.train and data.validation. Many processes, on many nodes, may call it at once.
Data open_data(const Config& config, const DataContext& context);

/// What would read the config's files.
struct DataGuess {
  std::map<std::string, std::string> columns;  ///< Empty if they need none, or if none would do.
  bool pairs = false;
};

DataGuess guess_data(const Config& config, const std::filesystem::path& model_folder);

}  // namespace zt
